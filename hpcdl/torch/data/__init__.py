"""A script's data, whatever its kind, as the batches of leases."""
