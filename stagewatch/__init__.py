"""Stagewatch's public Python API."""
