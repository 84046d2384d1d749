from train_kernels import *  # noqa: F403  (the root's train_kernels.py, which takes this file's place in a wheel)
