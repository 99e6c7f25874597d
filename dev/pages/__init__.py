"""The generators of pages of the manual, and of the type stub."""
