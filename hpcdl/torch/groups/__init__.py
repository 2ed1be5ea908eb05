"""A worker that is a group of ranks, with DDP or FSDP2 inside it."""
