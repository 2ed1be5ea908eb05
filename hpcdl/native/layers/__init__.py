"""The layers. Each has its options, its tensors, and a forward and a backward pass."""
