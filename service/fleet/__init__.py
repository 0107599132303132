"""Workers, and the scheduling of runs onto their slots."""
