# The pause from the first step.
pause_start = 0.0
