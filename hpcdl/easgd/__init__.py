"""The exchange strategies and their compression. Nothing here uses MPI or files."""
