"""The FLOP counter."""
