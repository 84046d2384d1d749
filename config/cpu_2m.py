# The demo's shape with a vocabulary of 8,192, 1.8M parameters, on 3.3M tokens.
data = "data/small"
out = "out/cpu_2m"
vocab_size = 8192  # for bench.py; in training the data sets it

steps = 1600
batch_tokens = 2048
lr = 0.01
adam_lr = 0.006
weight_decay = 0.05
warmup_steps = 100
eval_every = 160
eval_tokens = 131_072
save_every = 0
precision = "bf16"  # on a CPU without bf16 instructions, use fp32
compile = True
