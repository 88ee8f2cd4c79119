"""Robust initial fits of a curve, by a global search over its parameters."""
