# Fine-tune an instruct model on conversations, with the pause. docs/chat.md has the whole recipe.
#   python convert.py HuggingFaceTB/SmolLM2-135M-Instruct --out out/instruct
#   python prepare.py YOUR_CHATS.jsonl --out data/chats --tokenizer out/instruct
# The sizes suit a few minutes on a CPU. On a GPU, raise seq_len to hold your conversations, then the rest.
init_from = "out/instruct"
data = "data/chats"
out = "out/chat_pause"

pause_from_token = True  # the model starts as the function that was imported
pause_start = 0.0

seq_len = 256
steps = 6
batch_tokens = 1024
eval_tokens = 4096
warmup_steps = 2

lr = 1e-3  # far below the rates for training from scratch, which would undo the pretraining
adam_lr = 1e-4
weight_decay = 0.0
