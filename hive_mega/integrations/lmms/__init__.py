"""The lmms-eval plug-in, and the paper's benchmarks. Needs the `eval` extra."""
