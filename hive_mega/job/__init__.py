"""From settings and a run's past to a job that can start, and the folder that records it."""
