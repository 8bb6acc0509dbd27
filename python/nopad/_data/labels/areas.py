"""Validates COCO's `area`. Some converters write 0, 1, a fraction or the image's area there."""

from dataclasses import replace

from pycocotools import mask as coco_mask

from nopad._data.labels.issue_counter import IssueCounter
from nopad._data.labels.masks import to_rle
from nopad._data.labels.types import Annotation, LabeledDataset

# Rasterizing is slow, so an area over this fraction of the box skips the mask check.
_MIN_BOX_FRACTION = 0.2


def drop_implausible_areas(dataset: LabeledDataset, issues: IssueCounter) -> None:
    items = [item for image in dataset.images for item in image.annotations]
    box_areas = [_compute_box_area(item) for item in items]
    is_constant = len({item.area for item in items}) == 1 and max(box_areas) > 2 * min(box_areas)
    for image in dataset.images:
        for index, item in enumerate(image.annotations):
            if item.area is None:
                continue
            if is_constant or not _is_plausible(item.area, item, image.size):
                issues("an implausible area, replaced by the box's area", item.name)
                image.annotations[index] = replace(item, area=None)


def _compute_box_area(item: Annotation, margin: float = 0) -> float:
    x1, y1, x2, y2 = item.box
    return (x2 - x1 + margin) * (y2 - y1 + margin)


def _is_plausible(area: float, item: Annotation, size: tuple[int, int]) -> bool:
    x1, y1, x2, y2 = item.box
    min_area = _MIN_BOX_FRACTION * _compute_box_area(item)
    if not item.mask:  # the thinnest possible object is a line across its box
        min_area = min(min_area, max(x2 - x1, y2 - y1))
    if min_area <= area <= _compute_box_area(item, margin=2):
        return True
    if not item.mask:
        return False
    mask_area = float(coco_mask.area(to_rle(item.mask, size)))
    return area > 0 and mask_area / 2 <= area <= 2 * mask_area + 1
