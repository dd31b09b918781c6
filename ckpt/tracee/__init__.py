"""Traced processes: following them, stopping them unnoticed, and making calls in their name."""
