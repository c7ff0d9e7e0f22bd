"""A user's own module or function, and what it holds."""
