"""Training state as pieces: snapshots, checkpoints and their one reader. No torch."""
