# 21M parameters with a vocabulary of 8,192, on 98M tokens: minutes on one GPU.
#   python prepare.py YOUR_TEXT --out data/small --train_tokenizer 8192
# Any tokenizer works. A larger vocabulary adds 384 parameters an id.
data = "data/small"
out = "out/small_21m"

n_layer = 8
d_model = 384
n_head = 6
n_kv_head = 3
head_dim = 64
d_ffn = 1536
vocab_size = 8192  # for bench.py; in training the data sets it
seq_len = 1024
window = 256
full_every = 4

steps = 3000
batch_tokens = 32_768
micro_batch = 32
adam_lr = 0.006
weight_decay = 0.05
warmup_steps = 200
eval_every = 250
eval_tokens = 1_048_576
save_every = 1000
