"""The combinations that are refused, because they would fail or train wrongly."""
