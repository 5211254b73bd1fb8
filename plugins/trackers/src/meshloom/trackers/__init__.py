"""Callbacks that send a run to TensorBoard, MLflow or Weights & Biases."""
