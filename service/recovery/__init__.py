"""What to do after a fault, and how to prepare for one. Pure functions."""
