"""What only maintainers run: the benchmark, page generators, fuzzer and exhaustive checks."""
