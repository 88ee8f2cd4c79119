"""Backends that evaluate a `Spec`: a NumPy log density and a PyMC model."""
