"""Sends a run's numbers to TensorBoard, Weights & Biases and MLflow."""
