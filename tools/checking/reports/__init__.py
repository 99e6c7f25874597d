"""A check's report, and one module for each format that it is written in."""
