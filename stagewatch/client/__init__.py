"""The Python client of the HTTP API."""

from .client import RESTING_STATES, Client, Update

__all__ = ["RESTING_STATES", "Client", "Update"]
