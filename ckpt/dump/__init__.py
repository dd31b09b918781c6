"""Saving a job: from frozen processes to a durable image."""
