# The paper's 1B on 100B tokens, for 8 B200s. Its data is not public, so this takes FineWeb-Edu.
#   python prepare.py hf://datasets/HuggingFaceFW/fineweb-edu/sample/350BT --out data/fineweb_cl100k \
#       --tokenizer cl100k_base --max_tokens 151e9
# On an H100 or H200 add --precision=fp8. docs/method.md marks what the paper leaves open.
data = "data/fineweb_cl100k"
out = "out/paper_1b"

n_layer = 24
d_model = 1536
n_head = 16
n_kv_head = 8
head_dim = 96
d_ffn = 6656
vocab_size = 100_277  # for bench.py; in training the data sets it
seq_len = 8192
window = 2048
full_every = 6

batch_tokens = 524_288
steps = 100_000_000_000 // batch_tokens
micro_batch = 4
warmup_steps = 200
precision = "mxfp8"
eval_every = 1000
eval_tokens = 10_485_760
save_every = 1000
