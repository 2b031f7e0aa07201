"""A seeded fuzzer for the parsers that fedjury has written itself."""
