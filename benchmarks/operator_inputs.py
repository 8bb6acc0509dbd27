"""Inputs that the operator benchmarks share."""

import math

import torch
from torch import Tensor

from harness import Size

FEATURE_SIZE = (200, 304)
STRIDE = 4
# The reference batch, resized to a short side of 800.
RESIZED_SIZES = [(800, 1066), (1199, 800), (800, 1199), (800, 1066)]


def compute_feature_size(image_size: Size, stride: int) -> Size:
    return math.ceil(image_size[0] / stride), math.ceil(image_size[1] / stride)


def make_random_boxes(count: int, min_size: float = 16, max_size: float = 112) -> Tensor:
    """Return boxes at uniform positions in the image that a FEATURE_SIZE map covers."""
    sizes = torch.empty(count, 2).uniform_(min_size, max_size)
    corners = torch.rand(count, 2) * (torch.tensor(FEATURE_SIZE[::-1]) * STRIDE - sizes)
    return torch.cat([corners, corners + sizes], dim=1)


def make_nms_inputs(count: int, class_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return boxes, scores and labels like a box head's, with about ten boxes per object."""
    object_count = count // 10
    object_indices = torch.randint(object_count, (count,))
    boxes = make_random_boxes(object_count)[object_indices] + 2 * torch.randn(count, 4)
    scores = torch.randperm(count) / count
    return boxes, scores, torch.randint(class_count, (object_count,))[object_indices]
