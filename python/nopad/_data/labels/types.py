from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Id = int | str
Box = tuple[float, float, float, float]  # x1, y1, x2, y2

JsonObject = dict[str, Any]  # parsed from JSON or YAML
Rle = JsonObject  # COCO's run-length encoding, with "size" and "counts"
Mask = list[list[float]] | Rle  # each polygon is [x0, y0, x1, y1, ...]


@dataclass(frozen=True)
class ReadOptions:
    channels: int = 3
    skip_bad_files: bool = False
    crowds_as_objects: bool = False
    white: float | None = None  # white level of images over 8 bits; None estimates it per image
    names: Path | None = None  # the data.yaml with the class names
    excluded: tuple[Path, ...] = ()  # the directories of other splits


@dataclass(frozen=True, slots=True)
class Annotation:
    name: str  # for messages, such as "annotation 4711" or "street.txt, line 3"
    category: Id
    box: Box
    is_crowd: bool = False
    area: float | None = None
    mask: Mask | None = None
    keypoints: list[float] | None = None  # flattened (x, y, visibility) triples


@dataclass
class LabeledImage:
    file: Path
    size: tuple[int, int]  # height and width, after the EXIF orientation is applied
    annotations: list[Annotation] = field(default_factory=list)
    estimated_white_level: float | None = None  # only for integer images over 8 bits


@dataclass
class LabeledDataset:
    source: Path  # the annotation file, or the directory of annotation files
    categories: dict[Id, str] = field(default_factory=dict)  # category id -> class name
    images: list[LabeledImage] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # every label and image file that was read
    has_zero_based_ids: bool = False  # whether category ids are indices in a class list, as in YOLO
    keypoint_count: int = 0
    skeleton: list[list[int]] = field(default_factory=list)  # pairs of 0-based keypoint indices
    flip_indices: list[int] | None = None  # YOLO's `flip_idx`
    keypoint_names: list[list[str]] = field(default_factory=list)  # for each class that has them
