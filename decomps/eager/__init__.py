"""Unmodified eager code on the refs."""
