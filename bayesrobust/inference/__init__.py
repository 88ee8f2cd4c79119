"""Mode finding and sampling for a log density."""
