n_layer, d_model, n_head, n_kv_head, head_dim, d_ffn = 2, 8, 2, 1, 8, 8
seq_len, window, full_every, shared_ffn = 8, 4, 2, True
steps, batch_tokens, warmup_steps, pause_start, eval_every, device = 5, 32, 1, 0.2, 1, "cpu"
