"""A run: its folder, checkpoints, log and progress, and where a job starts from."""
