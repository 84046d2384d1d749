# A standard decoder: the pause never starts.
pause_start = 1.0
