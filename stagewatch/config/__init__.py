"""The run spec, and the pure functions that turn it into steps, layouts and plans."""
