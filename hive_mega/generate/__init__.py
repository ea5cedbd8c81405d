"""From a prompt to an answer: batches, the cache, early exit and sampling."""
