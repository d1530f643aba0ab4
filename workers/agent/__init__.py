"""One agent for each job and node."""
