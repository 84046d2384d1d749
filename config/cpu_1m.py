# The comparison in docs/results.md: 1.4M parameters on 8.2M tokens, in a BPE of 2,048 trained on the data.
data = "data/english_2k"
out = "out/cpu_1m"
vocab_size = 2048  # for bench.py; in training the data sets it

n_layer = 6
seq_len = 128
full_every = 3

steps = 2000
micro_batch = 32
adam_lr = 0.006
weight_decay = 0.05
warmup_steps = 100
eval_every = 200
eval_tokens = 262_144
precision = "bf16"  # on a CPU without bf16 instructions, use fp32
compile = True
