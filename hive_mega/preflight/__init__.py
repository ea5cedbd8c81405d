"""Tries a job's nodes, network, storage and weights before it starts."""
