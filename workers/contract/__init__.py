"""Values that cross rooms. Standard library only."""
