"""A training run, from the user's request to each rank's loop."""
