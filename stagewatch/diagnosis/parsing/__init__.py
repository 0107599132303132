"""Reads what people have after a hang: bundles, stack dumps and logs. `read` is the way in."""
