"""A comparison: which runs to train, and what their logs say about each arm against the control."""
