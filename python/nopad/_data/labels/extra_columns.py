"""Distinguishes YOLO polygons from boxes followed by a confidence, track id or keypoints."""

import cmath
import math
from collections.abc import Sequence
from itertools import pairwise

EXTRA_COLUMNS_ERROR = (
    "a line with extra columns (remove them or, if they are keypoints, give their kpt_shape in a "
    "data.yaml)"
)
_MIN_CONCLUSIVE_LINES = 4  # for a file in which every line appears to have extra columns

PolygonLine = tuple[str, list[float]]  # (file name and line number, values after the class id)


def find_extra_columns(lines_by_file: Sequence[Sequence[PolygonLine]]) -> str | None:
    """Return a flagged line if most lines, or all in one file, satisfy `has_extra_columns`."""
    flagged = []
    for lines in lines_by_file:
        flagged_in_file = [location for location, values in lines if has_extra_columns(values)]
        if len(flagged_in_file) == len(lines) >= _MIN_CONCLUSIVE_LINES:
            return flagged_in_file[0]
        flagged += flagged_in_file
    return flagged[0] if 2 * len(flagged) > sum(map(len, lines_by_file)) else None


def has_extra_columns(values: Sequence[float]) -> bool:
    ends_with_track_id = values[-1] == 1 and 1 not in values[1:-1:2]
    return ends_with_track_id or _is_pose(values) or (_is_box(values) and _has_sharp_turns(values))


def _is_box(values: Sequence[float]) -> bool:
    x, y, width, height = values[:4]
    return width / 2 <= min(x, 1 - x) + 0.01 and height / 2 <= min(y, 1 - y) + 0.01


def _is_pose(values: Sequence[float]) -> bool:
    """Return whether `values` are a box inside the image, followed by points inside the box."""
    (x, y, width, height), points = values[:4], zip(values[4::2], values[5::2], strict=True)

    def is_inside(point: tuple[float, float]) -> bool:
        return abs(point[0] - x) <= 0.6 * width and abs(point[1] - y) <= 0.6 * height

    return (
        len(values) >= 8
        and _is_box(values)
        and all(is_inside(point) for point in points if max(point) > 0)
        and not is_inside((width, height))  # a polygon's second vertex would be inside
    )


def _has_sharp_turns(values: Sequence[float]) -> bool:
    """Return whether the mean exterior angle is over 90 degrees, as it is for unrelated values.

    This also holds for any triangle that does not repeat its first vertex.
    """
    vertices = list(map(complex, values[::2], values[1::2]))
    ring = vertices[:-1] if vertices[0] == vertices[-1] else vertices
    edges = [end - start for start, end in pairwise(ring[-1:] + ring)]
    pairs = pairwise(edges[-1:] + edges)
    angles = (abs(cmath.phase(b / a)) if a and b else math.pi for a, b in pairs)
    return sum(angles) > 1.01 * len(vertices) * math.pi / 2
