"""Records a rank's communication, using only the standard library and the job's own torch."""
