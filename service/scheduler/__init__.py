"""Giving devices to jobs. Pure functions."""
