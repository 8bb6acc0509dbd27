"""Rasterizes masks at the training size, each only within its bounding rectangle (window)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from torch import Tensor

from nopad._data.labels.masks import compute_run_ends, to_rle
from nopad._data.labels.types import Mask, Rle
from nopad._training.augmentation import AugmentParams, Size


def rasterize_masks(
    masks: Sequence[Mask], source_size: Size, sample: AugmentParams
) -> tuple[Tensor, Tensor]:
    """Return the concatenated mask pixels, and windows [N, 5] of (offset, y, x, height, width)."""
    patches, windows, start = [np.empty(0, np.uint8)], [], 0
    for mask in masks:
        if isinstance(mask, list):
            origin, patch = _rasterize_polygons(mask, sample)
        else:
            origin, patch = _resample_rle(mask, source_size, sample)
        patches.append(patch.ravel())
        windows.append((start, *origin, *patch.shape))
        start += patch.size
    table = torch.tensor(windows, dtype=torch.int64).reshape(-1, 5)
    return torch.from_numpy(np.concatenate(patches)), table


def expand_masks(pixels: Tensor, windows: Tensor, size: Size) -> Tensor:
    """Convert flat pixels and windows to masks [N, height, width]."""
    masks = pixels.new_zeros(len(windows), *size)
    for mask, (start, y, x, h, w) in zip(masks, windows.tolist(), strict=True):
        mask[y : y + h, x : x + w] = pixels[start : start + h * w].view(h, w)
    return masks


def to_mask_windows(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Convert masks [N, height, width] to flat pixels and full-size windows."""
    count, height, width = masks.shape
    windows = torch.tensor([0, 0, 0, height, width]).repeat(count, 1)
    windows[:, 0] = torch.arange(count) * height * width
    return masks.flatten().byte(), windows


def _compute_window(points: NDArray[np.float64], sample: AugmentParams) -> tuple[Size, Size]:
    """Return the origin and size of the bounding box of `points`, clipped to the output."""
    left, top = np.floor(points.min(0)).clip(0, sample.size[::-1]).astype(int).tolist()
    right, bottom = np.ceil(points.max(0)).clip(0, sample.size[::-1]).astype(int).tolist()
    return (top, left), (bottom - top, right - left)


def _rasterize_polygons(
    polygons: list[list[float]], sample: AugmentParams
) -> tuple[Size, NDArray[np.uint8]]:
    transformed = [sample.transform_points(np.reshape(polygon, (-1, 2))) for polygon in polygons]
    origin, size = _compute_window(np.concatenate(transformed), sample)
    if 0 in size:
        return origin, np.empty(size, np.uint8)
    shifted = [(polygon - origin[::-1]).ravel().tolist() for polygon in transformed]
    return origin, coco_mask.decode(to_rle(shifted, size))


def _resample_rle(
    mask: Rle, source_size: Size, sample: AugmentParams
) -> tuple[Size, NDArray[np.uint8]]:
    """Resample `mask` by nearest neighbor, without decoding it at full size."""
    x, y, width, height = coco_mask.toBbox(to_rle(mask, source_size))
    corners = sample.transform_points(np.array([(x, y), (x + width, y + height)]))
    origin, size = _compute_window(corners, sample)
    centers = [origin[axis] + np.arange(size[axis]) + 0.5 for axis in (0, 1)]
    for axis in np.flatnonzero([sample.vflip, sample.hflip]):
        centers[axis] = sample.size[axis] - centers[axis]
    grid, resized_size = np.ix_(*centers), sample.untranspose(sample.size)
    rows, columns = (
        sample.crop_origin[axis]
        + (positions * sample.crop_size[axis] / resized_size[axis]).astype(np.int64)
        for axis, positions in enumerate(grid[::-1] if sample.is_transposed else grid)
    )
    run_indices = np.searchsorted(compute_run_ends(mask), rows + columns * source_size[0], "right")
    return origin, (run_indices % 2).astype(np.uint8)
