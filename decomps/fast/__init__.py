"""Lean forwards and closed-form backwards, which a compile traces in place of the refs."""
