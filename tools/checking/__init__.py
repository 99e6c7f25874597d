"""The checker: it runs the samples through a target, and judges the results."""
