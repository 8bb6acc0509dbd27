"""Pickles of `to_torchvision` models store the path `nopad._families.conversion.grid_anchors`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator


def grid_anchors(
    generator: AnchorGenerator,
    strides: list[tuple[float, float]],
    grid_sizes: Sequence[Sequence[int]],
    _estimated_strides: object,
) -> list[Tensor]:
    """Replace `generator.grid_anchors`, using the backbone's exact `strides`.

    torchvision estimates a stride as image size // feature map size, which is exact only if the
    image size is a multiple of the stride.
    """
    stride_tensors = [[torch.tensor(value) for value in stride] for stride in strides]
    return list(AnchorGenerator.grid_anchors(generator, grid_sizes, stride_tensors))
