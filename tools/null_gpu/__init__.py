"""A null H100, on which all of the real CUDA host code runs. It computes nothing and takes no time."""
