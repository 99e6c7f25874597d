"""The pass that computes hand-written formulas, such as `log(1 + exp(x))`, by a safer way."""
