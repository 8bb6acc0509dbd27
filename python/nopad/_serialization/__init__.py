"""Writes and reads model files."""
