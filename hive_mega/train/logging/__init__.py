"""What is measured of a step, and where it is shown."""
