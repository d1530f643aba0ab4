"""Describes, builds, initialises and exports the models of transformers. No file is about one family."""
