# Phase the pause into a pretrained model. The shape comes from the checkpoint.
#   python convert.py HuggingFaceTB/SmolLM2-135M --out out/smollm2
#   python prepare.py YOUR_TEXT --out data/smollm2 --tokenizer out/smollm2
init_from = "out/smollm2"
data = "data/smollm2"
out = "out/smollm2_pause"

pause_from_token = True  # the model computes the same function on both sides of the switch
pause_start = 0.1
seq_len = 2048

steps = 1000
batch_tokens = 131_072
micro_batch = 8
lr = 1e-3  # far below the rates for training from scratch, which would undo the pretraining
adam_lr = 1e-4
weight_decay = 0.0
warmup_steps = 50
eval_tokens = 524_288
