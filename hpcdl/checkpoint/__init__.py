"""What a run stores: models, checkpoints and its folder. It knows tensors, not layers."""
