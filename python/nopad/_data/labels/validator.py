"""Validates a dataset of any format, and collects its errors to report them together."""

import math
import os
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from nopad import _C
from nopad._data.labels.areas import drop_implausible_areas
from nopad._data.labels.deduplication import merge_duplicates
from nopad._data.labels.file_search import ImageDirectory, parse_portable_path
from nopad._data.labels.issue_counter import IssueCounter
from nopad._data.labels.masks import find_rle_error, is_polygon
from nopad._data.labels.types import (
    Annotation,
    Box,
    LabeledDataset,
    LabeledImage,
    Mask,
    ReadOptions,
)
from nopad._data.labels.values import parse_number, parse_numbers
from nopad._images.files import ImageInfo, UnreadableImageError, check_image
from nopad._utils.progress import Progress

_MIN_BOX_SIZE = 0.01  # in pixels; a thinner box may have zero size in float32
MAX_NORMALIZED_VALUE = 1.5  # normalized coordinates may exceed 1, since boxes may leave the image
_MIN_INSIDE_FRACTION = 0.75  # a box with less of its area inside the image gets a warning
_MAX_THREADS = 8  # each holds a decoded image


class DatasetValidator:
    """Builds `dataset`, and counts the errors, skipped entries and warnings for `finish`."""

    def __init__(self, source: Path, image_directory: Path, options: ReadOptions) -> None:
        if not image_directory.is_dir():
            raise ValueError(f"{image_directory}: no such directory of images")
        self.dataset = LabeledDataset(source, files=[] if source.is_dir() else [source])
        self.directory = ImageDirectory(image_directory, options.excluded)
        # Each counter is called with the type of an issue and an example of it.
        self.error, self.skip, self.warn = IssueCounter(), IssueCounter(), IssueCounter()
        self.options = options
        # Unreadable or missing images are errors, unless --skip-bad-files is given.
        self.bad_file = self.skip if options.skip_bad_files else IssueCounter()
        self._box_count = self._normalized_count = 0

    def log(self, text: str) -> None:
        print(f"{self.dataset.source}: {text}", file=sys.stderr)

    def find_images(self, names: Sequence[str]) -> list[Path]:
        """Resolve each of `names`. A path that does not exist is searched for by its file name."""
        files = [self.directory.path / parse_portable_path(name) for name in names]
        guesses = {}
        for index, name in enumerate(names):
            if os.path.isfile(files[index]):  # noqa: PTH113  (Path.is_file can raise ENAMETOOLONG)
                continue
            if len(matches := self.directory.find_candidates(name)) > 1:
                self.error("an ambiguous image name", f"{name}: {matches[0]}, {matches[1]}")
            if matches:
                guesses[index] = matches[0]
        guess_by_path = {files[index]: guess for index, guess in guesses.items()}
        reference_counts = Counter([*files, *guess_by_path.values()])
        for index, guess in guesses.items():
            if reference_counts[guess] == 1:  # otherwise the file belongs to another entry
                files[index] = guess
                self.warn("an image found by its name", f"{guess} for {names[index]}")
        return files

    def add_images(self, files: Sequence[Path]) -> list[LabeledImage | None]:
        def try_check_image(file: Path) -> ImageInfo | UnreadableImageError:
            try:
                return check_image(file, self.options.channels, self.options.white)
            except UnreadableImageError as error:
                return UnreadableImageError(file, error.reason)  # the traceback holds the image

        images: list[LabeledImage | None] = []
        pool = ThreadPoolExecutor(min(_MAX_THREADS, _C.available_cpu_count()))
        with pool, Progress(len(files), "checking images") as bar:
            for file, result in zip(files, pool.map(try_check_image, files), strict=True):
                bar.update()
                image = None
                if isinstance(result, UnreadableImageError):
                    self.bad_file("an unreadable image", result)
                else:
                    image = LabeledImage(file, result.size, [], result.estimated_white_level)
                    for text in result.warnings:
                        self.warn("unusual image values, pages or channels", f"{file}: {text}")
                images.append(image)
        self.dataset.files += files
        self.dataset.images += filter(None, images)
        return images

    def check_listed_size(self, image: LabeledImage, width: object, height: object) -> None:
        """Compare the size in the labels with the image's. Tools write 0 or nothing if unknown."""
        for listed, actual in zip((height, width), image.size, strict=True):
            if parse_number(str(listed or 0).strip() or 0) not in (0, actual):
                self.error(
                    "an image whose size after EXIF rotation is not the one listed",
                    f"{image.file}: {image.size[1]} x {image.size[0]}, not {width} x {height}",
                )
                return

    def apply_rotation(self, box: Box, degrees: object, location: str) -> Box:
        """Return the axis-aligned bounds of `box` after CVAT's `rotation` attribute is applied."""
        angle = math.radians((parse_number(degrees) or 0) % 180)
        if not angle:
            return box
        self.warn("a rotated box, replaced by its axis-aligned bounds", location)
        x1, y1, x2, y2 = box
        cosine, sine = abs(math.cos(angle)), math.sin(angle)
        half_width = round(((x2 - x1) * cosine + (y2 - y1) * sine) / 2, 6)
        half_height = round(((x2 - x1) * sine + (y2 - y1) * cosine) / 2, 6)
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        return x - half_width, y - half_height, x + half_width, y + half_height

    def add_annotation(self, image: LabeledImage, item: Annotation) -> None:
        location = f'{item.name} (image "{image.file.name}")'
        (x1, y1, x2, y2), (height, width) = item.box, image.size
        example = f"{location}: corners {[round(value, 3) for value in item.box]}"
        self._box_count += 1
        if 0 < max(x2, y2) <= MAX_NORMALIZED_VALUE < min(image.size) / 2:
            self._normalized_count += 1
            self.warn("a box within its image's first pixel", example)
        if min(x2 - x1, y2 - y1) < _MIN_BOX_SIZE:
            self.skip("a box with no width or height", example)
        elif min(x2, y2, width - x1, height - y1) < _MIN_BOX_SIZE:
            self.skip("a box outside its image", example)
        else:
            inside_area = (min(x2, width) - max(x1, 0)) * (min(y2, height) - max(y1, 0))
            if inside_area < _MIN_INSIDE_FRACTION * (x2 - x1) * (y2 - y1):
                self.warn("a box far beyond its image (corners instead of a size?)", example)
            mask = self._validate_mask(item.mask, image.size, location) if item.mask else None
            points = self._validate_keypoints(item.keypoints, location) if item.keypoints else None
            is_crowd = item.is_crowd and not self.options.crowds_as_objects
            image.annotations.append(replace(item, mask=mask, keypoints=points, is_crowd=is_crowd))

    def _validate_mask(self, mask: Mask, size: tuple[int, int], location: str) -> Mask | None:
        if isinstance(mask, dict):
            if error := find_rle_error(mask, size):
                self.error("a malformed run-length mask", f"{location}: {error}")
            return mask
        is_nested = isinstance(mask, list) and isinstance(mask[0], list)
        parsed = map(parse_numbers, mask) if is_nested else [parse_numbers(mask)]
        polygons = [xy for xy in parsed if xy is not None and is_polygon(xy, size)]
        if len(polygons) < (len(mask) if is_nested else 1):
            self.error("a polygon that is not pairs of numbers near its image", location)
            return None
        for polygon in polygons:
            if len(polygon) < 6:
                self.skip("a polygon of under three points", location)
            elif 0 < max(polygon) <= MAX_NORMALIZED_VALUE < min(size) / 2:
                self.warn("a polygon within its image's first pixel", location)
        return [polygon for polygon in polygons if len(polygon) >= 6] or None

    def _validate_keypoints(self, values: object, location: str) -> list[float] | None:
        points = parse_numbers(values)
        if points is None or len(points) % 3:
            self.error("keypoints that are not triples of finite numbers", location)
            return None
        count = self.dataset.keypoint_count = self.dataset.keypoint_count or len(points) // 3
        if len(points) != 3 * count:
            self.error(f"a number of keypoints other than {count}", location)
        return points

    def unify_class_names(self, key: Callable[[str], str]) -> None:
        """Give all classes whose names have the same `key` the first of those names."""
        first_names: dict[str, str] = {}
        for id, name in self.dataset.categories.items():
            self.dataset.categories[id] = first_names.setdefault(key(name), name)

    def finish(self) -> LabeledDataset:
        source = self.dataset.source
        # Sorting makes a run independent of the label format and of the order of its entries.
        self.dataset.images.sort(key=lambda image: image.file)
        if not self.error.format_lines():  # pycocotools must not get a malformed mask
            drop_implausible_areas(self.dataset, self.warn)
        self.unify_class_names(lambda name: " ".join(unicodedata.normalize("NFC", name).split()))
        merge_duplicates([self.dataset], self.warn)
        for name in self.dataset.categories.values():
            if not name.isprintable() or name != name.strip() or name in ("", "None"):
                self.warn("a class name that is blank or has hidden characters", ascii(name))
        for line in self.skip.format_lines():
            self.log(f"skipped {line}")
        for line in self.warn.format_lines():
            self.log(line)
        lines = [] if self.options.skip_bad_files else self.bad_file.format_lines()
        errors = [f"{line}; --skip-bad-files skips these" for line in lines]
        errors += self.error.format_lines()
        if 2 * self._normalized_count > self._box_count:
            errors.append("the boxes are fractions of the image's size, and must be pixels")
        if errors:
            raise ValueError("\n  ".join([f"{source} has errors:", *errors]))
        if not self.dataset.images:
            raise ValueError(f"{source} has no labeled images")
        return self.dataset
