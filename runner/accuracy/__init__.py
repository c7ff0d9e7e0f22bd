"""Whether one form of a computation gives the results of another."""
