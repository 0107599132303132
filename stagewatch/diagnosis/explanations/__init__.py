"""Each module turns one shape of evidence into findings."""
