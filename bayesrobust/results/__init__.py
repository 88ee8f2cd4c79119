"""Analysis of a sampled posterior: summaries, checks, predictions and cross-validation."""
