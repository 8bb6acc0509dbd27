"""Finds, reads and splits labeled datasets."""
