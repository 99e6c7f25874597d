"""The things that can be checked."""
