# The paper's ablation: the prediction also reads its own last 64 keys, so the cache grows by that much.
pause_start = 0.0
pause_window = 64
