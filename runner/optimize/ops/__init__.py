"""Custom ops: declaring, loading and checking them, and swapping them into a model."""
