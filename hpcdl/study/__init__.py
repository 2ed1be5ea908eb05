"""Using what was trained: evaluation, prediction and descriptions."""
