"""The measurements behind bench.py, and the baselines that they are set against."""
