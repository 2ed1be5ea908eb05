"""hpcdl's own layers: their ops on each device, their network, and their training step."""
