"""Exact answers, worked out with no arithmetic of the refs."""
