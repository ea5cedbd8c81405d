"""What a job meets on a cluster: launchers, signals, and ranks that fail or hang."""
