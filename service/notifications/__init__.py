"""Tells other systems of hangs, loss spikes, failures and completion."""
