"""The implementation of `nopad train` and `nopad.train`."""
