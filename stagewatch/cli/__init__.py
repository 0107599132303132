"""The `stagewatch` command."""
