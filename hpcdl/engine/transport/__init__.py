"""EASGD's messages over MPI."""
