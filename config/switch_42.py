# The paper's main schedule.
pause_start = 0.425
