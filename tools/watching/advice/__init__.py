"""What to do about a NaN, found by experiment.

`recording` keeps the ops that made each tensor, and `replay` runs them again with a change.
`cures` proposes changes, among them the safe spellings of `formulas`, and names one that works.
"""
