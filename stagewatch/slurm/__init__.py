"""Runs a run as a Slurm job: one dedicated worker on each node."""
