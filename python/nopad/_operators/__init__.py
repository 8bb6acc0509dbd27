"""The Python implementation of `nopad.ops`."""
