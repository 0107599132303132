"""Pure functions from evidence to a report. `diagnose` and `policy` are the ways in."""
