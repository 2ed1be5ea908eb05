"""Running on a cluster: supervising, submitting, watching and diagnosing."""
