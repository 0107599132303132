"""Errors whose message is meant for the user."""


class StagewatchError(Exception):
    """Says what was wrong and what to do. The command line prints it without a traceback."""
