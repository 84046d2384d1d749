from prepare import *  # noqa: F403  (the root's prepare.py, which takes this file's place in a wheel)
