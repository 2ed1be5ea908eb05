"""The wiring of a training run, and what it leaves in its folder."""
