# SmolLM2-135M's shape, for bench.py.
n_layer = 30
d_model = 576
n_head = 9
n_kv_head = 3
head_dim = 64
d_ffn = 1536
vocab_size = 49_152
seq_len = 2048
full_every = 1
rope_fraction = 1.0

batch_tokens = 2048
micro_batch = 1
