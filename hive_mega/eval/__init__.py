"""Measuring a model: accuracy, perplexity, and how its state moves."""
