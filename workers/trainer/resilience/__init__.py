"""Snapshots, restores, and the checks that find wrong results."""
