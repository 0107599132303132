"""Notices from outside the ranks that a job has stalled, and captures evidence."""
