"""What a profiler recorded, and where the time went."""
