"""Choosing a layout. Pure functions."""
