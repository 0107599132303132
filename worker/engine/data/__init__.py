"""Corpora: from files to the samples of a step. Nothing here imports torch."""
