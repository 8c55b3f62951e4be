"""The cache format: the only code that knows its files."""
