"""Pure functions from evidence to a report."""
