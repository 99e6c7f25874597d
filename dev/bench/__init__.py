"""The benchmark: `python -m dev.bench`."""
