"""The Python client of the HTTP API."""

from .client import Client, Update

__all__ = ["Client", "Update"]
