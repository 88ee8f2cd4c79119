"""Numerical routines on arrays, independent of the data and model layers."""
