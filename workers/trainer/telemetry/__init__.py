"""Timing, utilisation and profiles."""
