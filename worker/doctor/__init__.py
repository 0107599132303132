"""Checks a machine before it is trusted with a run."""
