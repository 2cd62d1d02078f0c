"""From rows to batches of tensors, for training and for inference."""
