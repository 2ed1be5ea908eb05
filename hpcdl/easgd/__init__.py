"""Elastic averaging: server and worker as state machines, with no MPI in them."""
