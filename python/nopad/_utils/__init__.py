"""Utilities that the commands share: flags, ranks, progress, outputs and signals."""
