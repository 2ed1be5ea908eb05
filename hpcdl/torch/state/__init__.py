"""What a training loop depends on beside the model, and how it is saved and restored."""
