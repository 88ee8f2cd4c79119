"""High-breakdown initial fits of a linear, mixed or nonlinear mean."""
