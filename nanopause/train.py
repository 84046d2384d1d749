from train import *  # noqa: F403  (the root's train.py, which takes this file's place in a wheel)
