"""Where NaN and infinities come from.

`tracer` sees every op, and tests its result with `ranges`. If that is not finite, `faults` finds
out why, and `marks` keeps the answer with the tensor. `passes` decides which faults mattered.
"""
