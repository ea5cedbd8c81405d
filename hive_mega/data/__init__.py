"""Data sets as training reads them. The subpackages make them."""
