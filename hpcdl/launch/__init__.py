"""Starts, supervises and restarts ranks, handles signals, and shares out the cores."""
