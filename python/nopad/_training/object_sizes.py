"""Warns of objects that resizing makes too small, and finds flags that enlarge them enough."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nopad._data.labels import LabeledImage
from nopad._models.model import Model
from nopad._training.auto_anchor import AnchorConfig
from nopad._training.config import TrainConfig

_MAX_TINY_FRACTION, _MAX_TINY_FRACTION_PER_CLASS = 0.25, 0.5
_SIZE_FACTORS = (1.25, 1.5, 2, 3, 4, 6, 8)
_TILE_SIZES = (4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 192, 128, 96, 64, 48, 32)
_MAX_SUGGESTED_SIZE, _SIZE_MULTIPLE = 4096, 32


class _ObjectSizes:
    def __init__(self, images: Sequence[LabeledImage], class_names: Sequence[str]) -> None:
        self._class_names = class_names
        self._image_sizes = [image.size for image in images for _ in image.annotations]
        items = [item for image in images for item in image.annotations]
        self._labels = np.array([item.category for item in items], np.int64)
        boxes = np.array([item.box for item in items], np.float64)
        self._areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)

    def describe_tiny_counts(self, config: TrainConfig, threshold: float) -> str | None:
        """Describe objects smaller than `threshold` pixels, if common overall or in a class."""
        scales = {size: _compute_area_scale(size, config) for size in set(self._image_sizes)}
        is_tiny = self._areas * [scales[size] for size in self._image_sizes] < threshold**2
        if is_tiny.mean() > _MAX_TINY_FRACTION:
            return f"{is_tiny.sum()} of {len(is_tiny)} objects"
        counts = np.bincount(self._labels)
        tiny_counts = np.bincount(self._labels[is_tiny], minlength=len(counts))
        if len(labels := np.flatnonzero(tiny_counts > _MAX_TINY_FRACTION_PER_CLASS * counts)):
            label = int(labels[tiny_counts[labels].argmax()])
            name = self._class_names[label]
            return f"{tiny_counts[label]} of {counts[label]} objects of {name!r}"
        return None


def describe_tiny_objects(
    images: Sequence[LabeledImage], model: Model, config: TrainConfig, uses_auto_anchor: bool
) -> str | None:
    """Return a warning or None. `uses_auto_anchor` is true if `fit_anchors` set the anchors."""
    objects, threshold = _ObjectSizes(images, model.class_names or []), model.get_min_object_size()
    if not (description := objects.describe_tiny_counts(config, threshold)):
        return None
    warning = (
        f"{description} are under {threshold:.0f} pixels once resized, too small for this model"
    )
    tiled_config = config
    if uses_auto_anchor:  # with --tile, `fit_anchors` may return the default size and anchors
        default = AnchorConfig()
        threshold = max(threshold, default.anchor_sizes[0] / 2)
        tiled_config = replace(config, min_size=[default.short_side], max_size=default.max_size)
    candidate_lists = [_list_smaller_tiles(tiled_config)]
    if not model.get_config().requires_fixed_size:
        candidate_lists.insert(0, _list_larger_sizes(config))
    suggestions = []
    for candidates in candidate_lists:
        for flags, candidate in candidates:
            if not objects.describe_tiny_counts(candidate, threshold):
                suggestions.append(flags)
                break
    advice = f": train with {' or with '.join(suggestions)}" if suggestions else ""
    return f"{warning}{advice}."


def _compute_area_scale(image_size: tuple[int, int], config: TrainConfig) -> float:
    size = (config.tile,) * 2 if config.tile and max(image_size) > config.tile else image_size
    return math.prod(config.compute_resized_size(size, config.min_size[-1])) / math.prod(size)


def _list_larger_sizes(config: TrainConfig) -> Iterator[tuple[str, TrainConfig]]:
    for factor in _SIZE_FACTORS:
        min_size, max_size = (
            math.ceil(factor * side / _SIZE_MULTIPLE) * _SIZE_MULTIPLE
            for side in (config.min_size[-1], min(config.max_size, 4 * config.min_size[-1]))
        )
        if max_size > _MAX_SUGGESTED_SIZE:
            return
        flags = f"--max-size {max_size}"
        if config.min_size[-1] >= max_size:  # only the long side limits the size
            min_size = config.min_size[-1]
        else:
            flags = f"--min-size {min_size} {flags}"
        larger_config = replace(config, min_size=[min_size], max_size=max_size)
        yield flags, replace(larger_config, fixed_size=None, letterbox_size=None)


def _list_smaller_tiles(config: TrainConfig) -> Iterator[tuple[str, TrainConfig]]:
    for tile in _TILE_SIZES:
        if not config.tile or tile < config.tile:
            yield f"--tile {tile}", replace(config, tile=tile)
