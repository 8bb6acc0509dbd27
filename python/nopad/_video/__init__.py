"""Video files. These modules need PyAV, which is an optional dependency."""
