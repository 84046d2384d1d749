# GPT-2's size, 124M parameters, on 10B tokens of FineWeb-Edu. The rates are the 1B's, untuned.
#   python prepare.py hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT --out data/fineweb_gpt2 --tokenizer gpt2
data = "data/fineweb_gpt2"
out = "out/gpt2_124m"

n_layer = 12
d_model = 768
n_head = 12
n_kv_head = 6
head_dim = 64
d_ffn = 2304
vocab_size = 50_257  # for bench.py; in training the data sets it
seq_len = 2048
window = 512
full_every = 6

batch_tokens = 524_288
steps = 10_000_000_000 // batch_tokens
micro_batch = 16
warmup_steps = 200
eval_every = 500
eval_tokens = 10_485_760
save_every = 1000
