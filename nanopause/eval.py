from eval import *  # noqa: F403  (the root's eval.py, which takes this file's place in a wheel)
