"""A study as files that others can use."""
