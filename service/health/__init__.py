"""Pure functions that turn signals into a diagnosis."""
