"""The measures behind eval.py and compare.py."""
