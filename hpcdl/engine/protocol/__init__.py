"""The server, a leader and a worker as state machines, which use neither MPI nor files."""
