# The CPU demo: 0.8M parameters on Python's standard library, in bytes. It is the defaults, so it sets nothing else.
#   python prepare.py
out = "out/demo"
