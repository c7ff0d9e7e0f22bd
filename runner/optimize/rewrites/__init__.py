"""Rewrites of traced graphs. They match what the code computes, so they serve any model."""
