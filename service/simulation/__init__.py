"""Estimates goodput by running faults through the real scheduler, diagnosis and recovery policy."""
