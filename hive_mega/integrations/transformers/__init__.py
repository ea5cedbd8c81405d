"""What transformers' Auto classes open an export as."""
