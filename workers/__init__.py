"""Doing. Nothing here knows the control plane."""
