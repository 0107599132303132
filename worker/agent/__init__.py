"""Leases attempts from the service, launches them, and reports on them."""
