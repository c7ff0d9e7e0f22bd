"""Watch a user's own job from inside its process: find its steps, count them and time them."""
