from model import *  # noqa: F403  (the root's model.py, which takes this file's place in a wheel)
