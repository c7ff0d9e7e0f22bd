"""One call that speeds up a user's own model, in the user's own loop. `model.optimize` is the way in."""
