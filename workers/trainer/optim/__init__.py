"""The optimizer and the loss scale."""
