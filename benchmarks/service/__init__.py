"""The server beside MLflow, under a large fleet, and at ten times the data."""
