"""Candidate models of the outliers of a generalized linear model."""
