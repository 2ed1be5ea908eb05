"""Layers, networks, optimisers and schedules, written once against the back ends' ops."""
