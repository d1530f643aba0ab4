"""Turns the configurations of other trainers into fragments of a spec."""
