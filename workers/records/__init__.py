"""A run's record, in each format that a release has written."""
