"""HIVE as other libraries see it."""
