"""Reads the text files that list a split's images: VOC's by stem, and Darknet's by path."""

import os
import re
from pathlib import Path

from nopad._data.labels.file_search import has_image_extension, list_files, parse_portable_path
from nopad._data.labels.validator import DatasetValidator
from nopad._data.labels.voc import read_voc
from nopad._data.labels.yolo import read_yolo

_IMAGE_DIRECTORIES = ("images", "jpegimages")


def read_image_list(validator: DatasetValidator) -> None:
    source = validator.dataset.source
    try:
        lines = [line.strip() for line in source.read_text("utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise ValueError(f"{source}: a list of images must be UTF-8 text") from error
    xml_root = _find_voc_directory(source)
    entries = [
        line for line in dict.fromkeys(lines) if line and not _is_comment(validator, line, xml_root)
    ]
    if all(has_image_extension(parse_portable_path(entry)) for entry in entries):
        images = validator.find_images([_resolve_entry(source, entry) for entry in entries])
        label_files_by_image = {image: _find_yolo_files(image) for image in images}
        if any(label_files_by_image.values()):
            read_yolo(validator, label_files_by_image)
            return
    if not xml_root:
        raise ValueError(
            f"{source} is neither a Darknet list of images that are in --images and have label "
            "files, nor a VOC list with an Annotations directory next to it or up to two levels up"
        )
    xml_by_stem = {
        file.relative_to(xml_root).with_suffix(""): file for file in list_files(xml_root, ".xml")
    }
    files = dict.fromkeys(_find_voc_file(entry, xml_by_stem, xml_root) for entry in entries)
    read_voc(validator, xml_root, list(files))


def _is_comment(validator: DatasetValidator, line: str, xml_root: Path | None) -> bool:
    is_image = os.path.isfile(validator.directory.path / line)  # noqa: PTH113  (never raises)
    has_xml = xml_root and os.path.isfile(xml_root / f"{line}.xml")  # noqa: PTH113
    return line.startswith("#") and not is_image and not has_xml


def _resolve_entry(source: Path, entry: str) -> str:
    """Resolve `entry` relative to the list file. CVAT adds the prefix "data/" to such paths."""
    path = parse_portable_path(entry)
    candidates = [path, path.relative_to("data")] if path.is_relative_to("data") else [path]
    for candidate in candidates:
        file = source.absolute().parent / candidate
        if (len(candidate.parts) > 1 or entry[0] == ".") and file.is_file():
            return str(file)
    return entry


def _find_yolo_files(image: Path) -> list[Path]:
    """Return the label file next to `image`, and that in the matching "labels" directory."""
    parts = image.absolute().with_suffix(".txt").parts
    indices = [index for index, part in enumerate(parts) if part.lower() in _IMAGE_DIRECTORIES]
    label_paths = [
        Path(*parts[:index], directory_name, *parts[index + 1 :])
        for index in reversed(indices)
        for directory_name in ("labels", "Labels")
    ]
    return [*_find_first_file([Path(*parts)]), *_find_first_file(label_paths)]


def _find_first_file(candidates: list[Path]) -> list[Path]:
    files = (file for path in candidates for file in (path, path.with_suffix(".TXT")))
    return [file for file in files if file.is_file()][:1]


def _find_voc_directory(source: Path) -> Path | None:
    for parent in source.resolve().parents[:3]:
        for child in sorted(parent.glob("*/")):
            if child.name.lower() == "annotations":
                return child
    return None


def _find_voc_file(entry: str, by_stem: dict[Path, Path], xml_root: Path) -> Path:
    # A per-class list names every image, followed by 1, 0 or -1 for the presence of the class.
    path = Path(parse_portable_path(re.sub(r"\s+(-1|0|1)$", "", entry)))
    stem = path.stem if has_image_extension(path) or path.suffix.lower() == ".xml" else path.name
    stems = [Path(parse_portable_path(entry)), path, path.parent / stem]
    if not (xml_root / path.parent).is_dir():  # as in "JPEGImages/3.jpg"
        stems.append(Path(stem))
    matches = (by_stem[stem] for stem in stems if stem in by_stem)
    return next(matches, xml_root / f"{path}.xml")
