"""Reads YOLO labels: a text file per image, with a class and normalized coordinates per line."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from nopad import _C
from nopad._data.labels.class_lists import ClassIdMap, build_class_id_maps
from nopad._data.labels.extra_columns import EXTRA_COLUMNS_ERROR, PolygonLine, find_extra_columns
from nopad._data.labels.types import Annotation, LabeledImage
from nopad._data.labels.validator import MAX_NORMALIZED_VALUE, DatasetValidator
from nopad._data.labels.values import parse_numbers
from nopad._data.labels.yolo_metadata import (
    YoloMetadata,
    is_class_list,
    read_yolo_metadata,
    starts_with_label_row,
)


class _LineError(ValueError):
    """The message is the type of issue, without the line's location."""


def read_yolo_directory(validator: DatasetValidator, files: Sequence[Path]) -> None:
    source, images_by_stem = validator.dataset.source, validator.directory.files_by_stem
    files_by_stem = defaultdict(list)
    for file in (file for file in files if not is_class_list(file)):
        stem = file.relative_to(source).with_suffix("")
        if stem in images_by_stem:
            files_by_stem[stem].append(file)
        elif _has_labels(file):
            validator.bad_file("labels with no image", file)
        else:
            validator.skip("a text file with no labels", file)
    pairs: dict[Path, list[Path]] = {}
    for stem, images in images_by_stem.items():
        if files_by_stem[stem]:
            pairs |= dict.fromkeys(images, files_by_stem[stem])
        elif _C.has_common_image_extension(images[0]):
            pairs[images[0]] = []  # unlabeled files with one stem are one image in several formats
    read_yolo(validator, pairs)


def _has_labels(file: Path) -> bool:
    """Return False for the image lists and READMEs that exports put among the labels."""
    return not re.search(rb"(?m)^[^#\n]*[A-Za-z]{3}", file.read_bytes())


def read_yolo(validator: DatasetValidator, candidates: Mapping[Path, list[Path]]) -> None:
    """Read the labels. `candidates` maps each image to its possible label files."""
    image_by_file: dict[Path, Path] = {}
    for image_file, paths in candidates.items():
        if paths and image_by_file.setdefault(paths[0], image_file).name != image_file.name:
            validator.error("labels that match several images", paths[0])
        for other in paths[1:]:
            if starts_with_label_row(other) and not filecmp.cmp(paths[0], other, shallow=False):
                validator.error("an image with two label files", f"{paths[0]} and {other}")
    label_files = [paths[0] if paths else None for paths in candidates.values()]
    dataset, files = validator.dataset, list(filter(None, label_files))
    dataset.files += files
    label_directories = list(dict.fromkeys(file.parent for file in files))
    search_roots = [dataset.source.resolve(), *(file.resolve().parent for file in files[:1])]
    search_roots += [directory.resolve() for directory in label_directories]
    search_path = (directory for start in search_roots for directory in (start, *start.parents[:2]))
    metadata = read_yolo_metadata(validator, search_path)
    dataset.has_zero_based_ids, dataset.flip_indices = True, metadata.flip_indices
    dataset.keypoint_names = metadata.keypoint_names
    id_maps = build_class_id_maps(validator, metadata, label_directories)
    polygon_lines = []
    for file, image in zip(label_files, validator.add_images(list(candidates)), strict=True):
        if image and file:
            polygon_lines.append(list(_read_file(validator, file, image, id_maps[file.parent])))
        elif image:
            validator.warn("an image with no label file, used as background", image.file)
    if line := find_extra_columns(polygon_lines):
        validator.error(EXTRA_COLUMNS_ERROR, line)
    dataset.categories = dict(sorted(dataset.categories.items()))


def _read_file(
    validator: DatasetValidator, file: Path, image: LabeledImage, id_map: ClassIdMap
) -> Iterator[PolygonLine]:
    """Add the annotations of `file` to `image`, and yield each line that is read as a polygon."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except UnicodeError:
        validator.error("a label file that is not UTF-8", file)
        return
    if not any(map(str.strip, lines)):
        validator.warn("an empty label file, used as background", file)
    for number, line in enumerate(lines, 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        location = f"{file.name}, line {number}"
        try:
            annotation = _read_line(location, fields, image.size, id_map.metadata)
        except _LineError as error:
            validator.error(str(error), f"{location}: {line.strip()}")
            continue
        if id_map.ids:
            annotation = replace(annotation, category=id_map.ids[annotation.category])
        validator.dataset.categories.setdefault(annotation.category, str(annotation.category))
        validator.add_annotation(image, annotation)
        if annotation.mask:
            yield location, [float(field) for field in fields[1:]]


def _read_line(
    name: str, fields: list[str], size: tuple[int, int], metadata: YoloMetadata
) -> Annotation:
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise _LineError("a line that is not numbers between spaces") from None
    if (
        not class_id.is_integer()
        or class_id < 0
        or (metadata.names and class_id not in metadata.names)
    ):
        raise _LineError("an unknown class")
    if metadata.names.get(int(class_id)) == "":
        raise _LineError(f"a class whose line in {metadata.file} is blank")
    keypoints, dims = None, metadata.keypoint_dims
    if metadata.keypoint_count and len(values) == 4 + metadata.keypoint_count * dims:
        if max(map(abs, values[4::dims])) > 2 * MAX_NORMALIZED_VALUE:
            raise _LineError("keypoints that are not fractions of the image's size")
        values, keypoints = values[:4], _read_keypoints(values[4:], size, dims)
    if len(values) < 4 or len(values) % 2:
        issue = EXTRA_COLUMNS_ERROR if len(values) > 4 else "a line with too few columns"
        raise _LineError(f"{issue}, which is not a box, a polygon or a pose")
    has_integer_column = any(value.is_integer() and value not in (0, 1) for value in values[4:])
    if has_integer_column and max(values[:4]) <= MAX_NORMALIZED_VALUE:
        raise _LineError(EXTRA_COLUMNS_ERROR)
    if parse_numbers(values) is None or max(map(abs, values)) > MAX_NORMALIZED_VALUE:
        raise _LineError("coordinates that are not fractions of the image's size")
    # Rounding recovers the pixel coordinates from which the normalized ones were computed.
    pixels = [round(value * extent, 2) for value, extent in zip(values, cycle(size[::-1]))]
    if len(pixels) > 4:
        xs, ys = pixels[::2], pixels[1::2]
        return Annotation(name, int(class_id), (min(xs), min(ys), max(xs), max(ys)), mask=[pixels])
    x, y, width, height = pixels
    box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return Annotation(name, int(class_id), box, keypoints=keypoints)


def _read_keypoints(values: list[float], size: tuple[int, int], keypoint_dims: int) -> list[float]:
    points = []
    for start in range(0, len(values), keypoint_dims):
        x, y, *visibility = values[start : start + keypoint_dims]
        if not visibility:  # without that column, (0, 0) marks an unlabeled keypoint
            visibility = [2.0 if x > 0 or y > 0 else 0.0]
        points += [x * size[1], y * size[0], *visibility]
    return points
