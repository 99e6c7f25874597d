"""The benchmark: `python -m primrefs.tools.bench`."""
