# One gated FFN call for both streams. Combine it with a schedule.
shared_ffn = True
