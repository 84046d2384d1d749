from compare import *  # noqa: F403  (the root's compare.py, which takes this file's place in a wheel)
