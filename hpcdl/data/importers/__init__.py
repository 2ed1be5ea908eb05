"""Importers: each streams one file format into a ShardWriter."""
