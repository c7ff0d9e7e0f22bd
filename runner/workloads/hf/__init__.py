"""Models of transformers, built from a config alone."""
