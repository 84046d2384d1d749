"""Devices and ranks, and the precision and kernels that work on them."""
