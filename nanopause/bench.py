from bench import *  # noqa: F403  (the root's bench.py, which takes this file's place in a wheel)
