"""The births of NaN and infinities.

`tracer` sees every op, and tests its result with `ranges`. If that is not finite, `births` finds
out why, and `marks` keeps the answer with the tensor. `passes` sees each backward pass, and decides
which births mattered. `cures` prescribes, with what `zeros` has learnt in the pass.
"""
