"""The model definition: an immutable spec of terms, noise, contamination and priors."""
