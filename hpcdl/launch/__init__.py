"""Starts, supervises and restarts ranks, queues runs, handles signals and shares out the cores."""
