"""From a conversation and its images to tokens and tiles."""
