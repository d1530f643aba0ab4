"""Deciding. Nothing here loads torch."""
