"""Datasets: the shard store, its importers, the epoch plan and the batchers."""
