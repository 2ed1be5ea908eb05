"""Darknet's .cfg and .weights files, written and read."""
