"""Data-dependent defaults: build a model spec and starting points from a design and settings."""
