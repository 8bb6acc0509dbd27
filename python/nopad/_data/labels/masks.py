"""Validates and converts COCO's masks. pycocotools does not validate its input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from nopad._data.labels.types import Mask, Rle


def is_polygon(coordinates: Sequence[float], size: tuple[int, int]) -> bool:
    """Require (x, y) pairs near the image, since pycocotools allocates by the outline's length."""
    return len(coordinates) % 2 == 0 and max(map(abs, coordinates), default=0) <= 10 * max(size)


def find_rle_error(mask: Rle, size: tuple[int, int]) -> str | None:
    if mask.get("size") != list(size):
        return f"expected the size {list(size)}, got {mask.get('size')}"
    counts = mask.get("counts")
    runs = _decode_counts(counts) if isinstance(counts, str) else counts
    if not isinstance(runs, list) or not all(isinstance(run, int) and run >= 0 for run in runs):
        return "counts must be non-negative run lengths"
    return None if sum(runs) == size[0] * size[1] else "counts do not add up to the size"


def _decode_counts(text: str) -> list[int] | None:
    """Decode the compressed counts as `rleFrString` of pycocotools does, or return None."""
    run_lengths: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        if not 0 <= code < 64 or shift > 30:
            return None
        value, shift = value | (code & 31) << shift, shift + 5
        if code < 32:
            value -= (code >> 4) << shift  # the sign
            run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
            value = shift = 0
    return None if shift else run_lengths


def to_rle(mask: Mask, size: tuple[int, int]) -> Any:
    untyped_mask: Any = mask
    if isinstance(mask, list):
        return coco_mask.merge(coco_mask.frPyObjects(untyped_mask, *size))
    return mask if isinstance(mask["counts"], str) else coco_mask.frPyObjects(untyped_mask, *size)


def compute_run_ends(mask: Rle) -> NDArray[np.int64]:
    """Return the end offset of each run in column-major order. Odd runs are foreground."""
    counts = mask["counts"]
    return np.cumsum((_decode_counts(counts) or []) if isinstance(counts, str) else counts)
