"""A job's steps, work and time, from what a profiler wrote of it. It needs no accelerator."""
