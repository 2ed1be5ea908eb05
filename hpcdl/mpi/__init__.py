"""Launchers, communicators, the tree and the transport. Importing this loads no MPI library."""
