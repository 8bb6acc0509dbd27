"""Trainable YOLO models, imported from ONNX files."""
