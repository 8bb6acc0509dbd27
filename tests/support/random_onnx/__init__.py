"""Seeded random ONNX graphs, for comparison with ONNX Runtime."""
