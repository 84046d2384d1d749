from sample import *  # noqa: F403  (the root's sample.py, which takes this file's place in a wheel)
