"""Trainable detectors. Layers run in torch; resizing, anchors, NMS and most losses run in C++."""
