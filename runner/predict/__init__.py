"""Predicts a step's time and memory on a chip that need not be here."""
