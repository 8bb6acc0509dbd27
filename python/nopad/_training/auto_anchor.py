"""Chooses the input size and the anchors of a small architecture from the labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from nopad._data.labels import LabeledDataset

FloatArray = NDArray[np.float64]

# The finest feature map has a stride of 8, and rarely detects objects under three strides.
_MIN_OBJECT_SIZE, _MAX_UNDERSIZED_FRACTION = 24, 0.25
_MIN_SHORT_SIDE, _MAX_SHORT_SIDE = 288, 640
_MIN_ANCHOR_IOU, _MIN_ANCHOR_RECALL = 0.4, 0.9


@dataclass(frozen=True)
class AnchorConfig:
    short_side: int = _MIN_SHORT_SIDE
    anchor_sizes: tuple[int, ...] = (32, 56, 96, 144, 208, 304)  # two per pyramid level
    aspect_ratios: tuple[float, ...] = (1.0, 1.8, 3.0)  # height over width
    has_last_stage: bool = False  # whether ResNet's layer4 adds a pyramid level

    @property
    def is_larger_than_default(self) -> bool:
        return self.short_side > _MIN_SHORT_SIDE

    @property
    def anchors_by_level(self) -> tuple[tuple[int, ...], ...]:
        levels = tuple(self.anchor_sizes[start : start + 2] for start in (0, 2, 4))
        if self.has_last_stage:
            return (*levels, tuple(round(1.5 * size) for size in levels[-1]))
        return levels

    @property
    def min_sizes(self) -> tuple[int, ...]:
        """The short sides for multi-scale training. Inference uses `min_sizes[-1]`."""
        return tuple(self.short_side * ninths // 9 for ninths in (6, 7, 8, 10, 11, 9))

    @property
    def max_size(self) -> int:
        return self.short_side * 16 // 9


def fit_anchors(
    datasets: Sequence[LabeledDataset], classes: Collection[str], tile: int | None
) -> AnchorConfig:
    """Fit the input size and anchors to the boxes. Each class has equal weight, as in mAP."""
    class_names, boxes, image_sizes = [], [], []
    for dataset in datasets:
        for image in dataset.images:
            for annotation in image.annotations:
                if dataset.categories[annotation.category] in classes and not annotation.is_crowd:
                    class_names.append(dataset.categories[annotation.category])
                    boxes.append(annotation.box)
                    image_sizes.append(
                        (tile, tile) if tile and max(image.size) > tile else image.size
                    )
    if not class_names:
        return AnchorConfig()
    counts, corners = Counter(class_names), np.array(boxes, np.float64)
    box_weights = np.array([1 / counts[name] for name in class_names])

    def compute_quantiles(values: FloatArray, *fractions: float) -> FloatArray:
        order = np.argsort(values)
        cdf = np.cumsum(box_weights[order]) / box_weights.sum()
        return values[order][np.searchsorted(cdf, fractions)]

    # An image's scale is short_side / reference_side, since max_size = short_side * 16 / 9.
    reference_sides = np.maximum(np.min(image_sizes, 1), np.max(image_sizes, 1) * 9 / 16)
    box_sizes = (corners[:, 2:] - corners[:, :2]) / reference_sides[:, None]
    object_sizes = np.sqrt(box_sizes.prod(1))
    required_side = _MIN_OBJECT_SIZE / compute_quantiles(object_sizes, _MAX_UNDERSIZED_FRACTION)[0]
    # Upscaling images beyond their median size would cost time and add no detail.
    limited_side = int(min(required_side, np.median(reference_sides), _MAX_SHORT_SIDE))
    short_side = max(limited_side // 32 * 32, _MIN_SHORT_SIDE)
    default_config = AnchorConfig(short_side)
    is_matched = _compute_best_anchor_iou(box_sizes * short_side, default_config) >= _MIN_ANCHOR_IOU
    if np.average(is_matched, weights=box_weights) >= _MIN_ANCHOR_RECALL:
        return default_config
    low, max_anchor_size = compute_quantiles(object_sizes * short_side, 0.05, 0.97)
    low = max(low, 8)
    sizes = tuple(round(size) for size in np.geomspace(low, max(max_anchor_size, 4 * low), 6))
    aspect_ratios = compute_quantiles(box_sizes[:, 1] / box_sizes[:, 0], 0.12, 0.5, 0.88)
    wide, median, tall = aspect_ratios.clip(0.1, 10)
    ratios = (min(wide, median / 1.4), median, max(tall, median * 1.4))
    return AnchorConfig(short_side, sizes, tuple(round(float(ratio), 2) for ratio in ratios))


def _compute_best_anchor_iou(box_sizes: FloatArray, config: AnchorConfig) -> FloatArray:
    """Return the best IoU of each (width, height) in `box_sizes` with a concentric anchor."""
    sizes = product(config.anchor_sizes, config.aspect_ratios)
    anchors = np.array([(size / ratio**0.5, size * ratio**0.5) for size, ratio in sizes])
    intersection = np.minimum(box_sizes[:, None], anchors).prod(2)
    union = box_sizes.prod(1)[:, None] + anchors.prod(1) - intersection
    return np.asarray((intersection / union).max(1))
