from convert import *  # noqa: F403  (the root's convert.py, which takes this file's place in a wheel)
