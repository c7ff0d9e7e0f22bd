"""A sweep through submitit. Its jobs take points from one queue, so each pays once for its start and its imports."""
