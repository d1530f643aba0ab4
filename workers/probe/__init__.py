"""Finds out which techniques give a model the loss and gradients that transformers gives it."""
