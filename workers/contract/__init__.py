"""Values that cross packages. Standard library only."""
