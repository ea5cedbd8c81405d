"""What a job would cost on a cluster, simulated with the trainer's own planner."""
