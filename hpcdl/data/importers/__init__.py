"""Importers, each of which streams one file format into a ShardWriter."""
