"""Turns a config and its data into a job: set-up, resuming, evaluation and checks."""
