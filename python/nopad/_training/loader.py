"""Loads and augments the images and targets of planned batches."""

import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torchvision.transforms.v2 import functional as transforms

from nopad._batches.image_batch import ImageBatch
from nopad._data.labels import Annotation
from nopad._images.files import read_image_chw
from nopad._models.targets import MASK_WINDOWS, collate
from nopad._training.augmentation import AugmentParams, Size
from nopad._training.batches import Batch
from nopad._training.dataset import TrainingSet
from nopad._training.masks import rasterize_masks
from nopad._utils.signals import ignore_signals_in_worker

Target = dict[str, Tensor]

# A box that is mostly cropped away would only add label noise.
_MIN_VISIBLE_FRACTION = 0.2
_MIN_BOX_SIZE = 1e-3  # in pixels; stays nonzero in float32 after a mosaic's offset is added

_COLOR_ADJUSTMENTS = (
    transforms.adjust_brightness,
    transforms.adjust_contrast,
    transforms.adjust_saturation,
)


def load_batches(
    dataset: "DetectionDataset", batches: Sequence[Batch], workers: int, pin_memory: bool
) -> Generator[tuple[ImageBatch, list[Target]], None, None]:
    # The "dataset" yields each batch's plan, and the workers load it in `collate_fn`.
    for result in DataLoader(
        cast(Dataset[Batch], batches),
        batch_size=None,
        collate_fn=partial(_load_batch, dataset),
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=ignore_signals_in_worker,
    ):
        if isinstance(result, ValueError):
            raise result
        yield result


def _load_batch(
    dataset: "DetectionDataset", batch: Batch
) -> tuple[ImageBatch, list[Mapping[str, Tensor]]] | ValueError:
    """Load `batch`. Workers return a ValueError, since `DataLoader` rewrites a raised one."""
    try:
        return collate(dataset[sample] for sample in batch)
    except ValueError as error:
        if get_worker_info() is None:
            raise
        picklable = ValueError(str(error))
        picklable.add_note(traceback.format_exc())
        return picklable


class DetectionDataset(Dataset[tuple[Tensor, Target]]):
    """Loads samples. Its FIFO cache holds `cache_bytes`, but at least `min_cached_images`."""

    def __init__(
        self,
        data: TrainingSet,
        min_cached_images: int = 0,
        cache_bytes: int = 0,
        transform: Callable[[Tensor, Target, AugmentParams], tuple[Tensor, Target]] | None = None,
    ) -> None:
        self._data, self._transform = data, transform
        self._min_cached_images, self._free_bytes = min_cached_images, cache_bytes
        self._cache: dict[int, Tensor] = {}

    def _read_cached(self, index: int) -> Tensor:
        if (pixels := self._cache.get(index)) is None:
            data = self._data
            pixels = read_image_chw(data.images[index].file, data.channels, data.white)
            self._cache[index] = pixels
            self._free_bytes -= pixels.nbytes
        while len(self._cache) > self._min_cached_images and self._free_bytes < 0:
            self._free_bytes += self._cache.pop(next(iter(self._cache))).nbytes
        return pixels

    def __getitem__(self, sample: AugmentParams) -> tuple[Tensor, Target]:
        pixels, target = self._load_mosaic(sample) if sample.pieces else self._load_sample(sample)
        return self._transform(pixels, target, sample) if self._transform else (pixels, target)

    def _load_sample(self, sample: AugmentParams) -> tuple[Tensor, Target]:
        data, image = self._data, self._data.images[sample.index]
        pixels = _transform_image(self._read_cached(sample.index), sample)
        for adjust, factor in zip(_COLOR_ADJUSTMENTS, sample.color_factors, strict=False):
            pixels[:3] = adjust(pixels[:3], factor)  # further channels are not colors
        boxes, keep = _transform_boxes(image.annotations, image.size, sample)
        annotations = list(compress(image.annotations, keep))
        labels = torch.tensor([item.category for item in annotations], dtype=torch.int64)
        target = {"boxes": torch.from_numpy(boxes[keep]), "labels": labels}
        if data.has_masks:
            masks = [item.mask or [] for item in annotations]
            target["masks"], target[MASK_WINDOWS] = rasterize_masks(masks, image.size, sample)
        if data.keypoint_count:
            target["keypoints"] = _transform_keypoints(annotations, data, sample)
        return pixels, target

    def _load_mosaic(self, sample: AugmentParams) -> tuple[Tensor, Target]:
        mosaic = torch.empty(*sample.size, self._data.channels, dtype=torch.uint8).permute(2, 0, 1)
        targets, mask_offset = [], 0
        for (y, x), piece in sample.pieces:
            pixels, target = self._load_sample(piece)
            mosaic[:, y : y + piece.size[0], x : x + piece.size[1]] = pixels
            target["boxes"] += torch.tensor([x, y, x, y])
            if "keypoints" in target:
                target["keypoints"] += torch.tensor([x, y, 0])
            if "masks" in target:  # each window is (offset in "masks", y, x, height, width)
                target[MASK_WINDOWS] += torch.tensor([mask_offset, y, x, 0, 0])
                mask_offset += len(target["masks"])
            targets.append(target)
        return mosaic, {key: torch.cat([target[key] for target in targets]) for key in targets[0]}


def _transform_image(pixels: Tensor, sample: AugmentParams) -> Tensor:
    """Crop, resize, transpose and flip `pixels` [C, H, W]."""
    (y, x), (height, width) = sample.crop_origin, sample.crop_size
    resized: Tensor = F.interpolate(
        pixels[None, :, y : y + height, x : x + width],
        sample.untranspose(sample.size),
        mode="bilinear",
        antialias=sample.antialias,
    )[0]
    transposed = resized.mT if sample.is_transposed else resized
    axes = list(compress((1, 2), (sample.vflip, sample.hflip)))
    return transposed.flip(axes) if axes else transposed


def _transform_boxes(
    annotations: Sequence[Annotation], image_size: Size, sample: AugmentParams
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the transformed boxes [N, 4], and a mask [N] of those to keep after the crop."""
    corners = np.array([item.box for item in annotations], np.float64).reshape(-1, 2, 2)
    unclipped = np.sort(sample.transform_points(corners.clip(0, image_size[::-1])), 1)
    clipped = unclipped.clip(0, sample.size[::-1]).astype(np.float32)
    extents = clipped[:, 1] - clipped[:, 0]
    keep = extents.prod(1) > _MIN_VISIBLE_FRACTION * (unclipped[:, 1] - unclipped[:, 0]).prod(1)
    return clipped.reshape(-1, 4), keep & (extents.min(1) > _MIN_BOX_SIZE)


def _transform_keypoints(
    annotations: Sequence[Annotation], data: TrainingSet, sample: AugmentParams
) -> Tensor:
    flat_keypoints = [item.keypoints or [0] * 3 * data.keypoint_count for item in annotations]
    points = np.array(flat_keypoints, np.float64).reshape(-1, data.keypoint_count, 3)
    # A keypoint that is cropped away lies outside its box, where the loss ignores it.
    points[..., :2] = sample.transform_points(points[..., :2])
    keypoints = torch.from_numpy(points).float()
    if sample.swaps_left_and_right and data.flip_indices:
        return keypoints[:, data.flip_indices]
    return keypoints
