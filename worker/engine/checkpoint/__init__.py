"""Checkpoints that any layout can load: rectangles of globally named tensors, and a manifest."""
