"""Serialization of fits: the current file format, and migrations from earlier formats."""
