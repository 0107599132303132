"""The life cycle of a run, from submission to deletion."""
