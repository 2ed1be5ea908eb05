"""Submits jobs to a cluster, reports their status, and diagnoses the cluster itself."""
