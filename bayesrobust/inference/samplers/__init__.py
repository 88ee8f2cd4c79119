"""MCMC samplers. Each takes a log density and its modes, and returns `Draws`."""
