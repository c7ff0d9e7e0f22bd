"""Prefill and decode as they are deployed, from the weights of an unmodified transformers model."""
