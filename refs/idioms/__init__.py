"""Noise and gradient helpers, which stand for no aten op."""
