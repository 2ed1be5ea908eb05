"""Each rank's loop: leases, membership, and the transport between ranks."""
