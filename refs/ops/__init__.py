"""The definitions, one family of ops to a file."""
