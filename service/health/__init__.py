"""Turning signals into a diagnosis. Pure functions."""
