"""Plain values: jobs, events, users and settings."""
