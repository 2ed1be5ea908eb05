"""Job scripts, installed as hpcdl.jobs."""
