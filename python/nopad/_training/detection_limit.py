"""Raises a model's maximum detections per image to cover the image with the most objects."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nopad import _C
from nopad._data.labels import LabeledImage
from nopad._models.model import Model

# False positives count toward the limit, and unseen images may have more objects.
_DETECTIONS_PER_OBJECT = 1.5


class ObjectCount(NamedTuple):
    objects: int
    file: Path


def count_max_objects(images: Iterable[LabeledImage], tile: int | None) -> ObjectCount:
    """Return the largest number of objects in one image or, with `tile`, in one tile."""
    return max(ObjectCount(_count_objects(image, tile), image.file) for image in images)


def raise_detection_limit(model: Model, object_count: int) -> None:
    limit = model.detection_limit
    if object_count > limit:
        max_limit = max(model.get_query_count() or _C.MAX_BOXES, limit)
        model.request_detections(min(math.ceil(_DETECTIONS_PER_OBJECT * object_count), max_limit))
    candidate_count = min(object_count, _C.MAX_BOXES)
    model.raise_candidate_limits(candidate_count, candidate_count)


def _count_objects(image: LabeledImage, tile: int | None) -> int:
    if not tile or max(image.size) <= tile:
        return len(image.annotations)
    x1, y1, x2, y2 = np.reshape([item.box for item in image.annotations], (-1, 4)).T
    _, *rects = _C.compute_tile_rects(image.size, tile, True)  # the first is the full image
    overlaps = (
        (x2 > rect.x) & (x1 < rect.x + rect.size[1]) & (y2 > rect.y) & (y1 < rect.y + rect.size[0])
        for rect in rects
    )
    return max(int(overlap.sum()) for overlap in overlaps)
