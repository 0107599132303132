"""A hang report, and its renderings."""
