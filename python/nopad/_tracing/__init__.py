"""Traces modules into graphs."""
