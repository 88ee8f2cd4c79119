"""Candidate models of the outliers of an additive model, and their ranking."""
