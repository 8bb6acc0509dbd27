"""The ragged containers, and their implementations of torch functions."""
