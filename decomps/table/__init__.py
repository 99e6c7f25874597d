"""`table()` and `register()`: entries, adapters, profiles and lowerings."""
