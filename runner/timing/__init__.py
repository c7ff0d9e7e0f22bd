"""Timers, and the rules for when to stop sampling."""
