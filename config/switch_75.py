# The paper's cheapest schedule: the pause runs during the cooldown only.
pause_start = 0.75
