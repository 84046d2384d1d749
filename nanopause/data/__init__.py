"""Text in, batches out. Nothing here imports torch, so preparing data starts at once and stays small."""
