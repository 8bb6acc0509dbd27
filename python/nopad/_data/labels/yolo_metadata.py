"""Reads the class names and keypoints of a YOLO dataset, from a YAML, text or JSON file."""

import json
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from nopad import _C
from nopad._data.labels.types import Id, JsonObject
from nopad._data.labels.validator import DatasetValidator

_LABEL_STUDIO_FILE = "notes.json"


@dataclass
class YoloMetadata:
    names: dict[Id, str] = field(default_factory=dict)  # class id -> class name
    keypoint_count: int = 0
    keypoint_dims: int = 3  # 2 for (x, y), or 3 for (x, y, visibility)
    flip_indices: list[int] | None = None
    file: Path | None = None  # the file that this metadata was read from
    keypoint_names: list[list[str]] = field(default_factory=list)


def is_class_list(file: Path) -> bool:
    # Other ".names" files are ignored, since Darknet ships those of COCO and VOC.
    names = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
    return file.name.lower() in names and not starts_with_label_row(file)


def starts_with_label_row(file: Path) -> bool:
    """Return whether `file` starts with a YOLO label: a class and at least four numbers."""
    row = rb"\W*\d[\d.]*([ \t]+-?[\d.][\d.e+-]*){4}"
    return file.is_file() and bool(re.match(row, file.read_bytes()))


def read_yolo_metadata(validator: DatasetValidator, directories: Iterable[Path]) -> YoloMetadata:
    """Return the metadata of the first of `directories` that has class names."""
    if (file := validator.options.names) and (document := read_document(file)):
        validator.dataset.files.append(file)
        return _parse_metadata(file, document)
    chosen = None
    for directory in dict.fromkeys(directories):
        try:
            by_file = read_class_lists(validator, directory)
        except ValueError:
            if chosen is None:
                raise
            continue
        for file, metadata in by_file.items():
            if chosen is None:
                chosen = metadata
                validator.log(f"class names are from {file}")
            elif metadata.names == chosen.names and metadata.keypoint_count > chosen.keypoint_count:
                chosen = metadata
    if chosen is None:
        validator.log("no classes.txt or data.yaml names the classes, so their ids are the names")
    return chosen or YoloMetadata()


def read_class_lists(validator: DatasetValidator, directory: Path) -> dict[Path, YoloMetadata]:
    by_file = {}
    for file in sorted(directory.glob("[!.]*")):
        # A data.yaml from --data overrides all other YAML files.
        is_overridden = validator.options.names and file.suffix.lower() in (".yaml", ".yml")
        if file.is_file() and not is_overridden and (document := read_document(file)):
            by_file[file] = _parse_metadata(file, document)
    validator.dataset.files += by_file
    if label_studio := by_file.get(directory / _LABEL_STUDIO_FILE):
        # Label Studio's classes.txt may not be in id order, so notes.json takes precedence.
        listed = by_file.get(directory / "classes.txt")
        if listed and sorted(listed.names.values()) == sorted(label_studio.names.values()):
            by_file = {directory / _LABEL_STUDIO_FILE: label_studio} | by_file
            by_file[directory / "classes.txt"] = replace(listed, names=label_studio.names)
        elif listed and list(label_studio.names) == list(listed.names):  # the classes were renamed
            del by_file[directory / _LABEL_STUDIO_FILE]
    if len({frozenset(metadata.names.items()) for metadata in by_file.values()}) > 1:
        raise ValueError(f"{' and '.join(map(str, by_file))} give different class names")
    return by_file


def read_document(file: Path) -> JsonObject | None:
    """Parse a class list of any format into the keys of a data.yaml, or return None."""
    try:
        if is_class_list(file):
            names = _C.parse_class_list(file.read_bytes())
            return {"names": names} if names else None
        if file.name == _LABEL_STUDIO_FILE and b'"categories"' in (text := file.read_bytes()):
            categories = json.loads(text)["categories"]
            return {"names": {entry["id"]: entry["name"] for entry in categories}}
        if file.suffix.lower() in (".yaml", ".yml"):
            return _read_yaml(file)
    except (ValueError, LookupError, TypeError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file}: cannot read class names: {error}") from error
    return None


class _StringLoader(yaml.BaseLoader):
    """Keeps scalars as strings, so `no` is not False, and rejects conflicting duplicate keys."""

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            is_relevant = "names" in mapping or key.value.isdigit()
            if is_relevant and self.construct_object(value, deep) != mapping[key.value]:
                raise yaml.YAMLError(f'the key "{key.value}" occurs twice')
        return mapping


def read_yaml_mappings(file: Path) -> list[JsonObject]:
    """Return the documents of `file` that are mappings, with all scalars as strings."""
    documents = yaml.load_all(file.read_bytes(), _StringLoader)
    return [document for document in documents if isinstance(document, dict)]


def _read_yaml(file: Path) -> JsonObject | None:
    try:
        return next((mapping for mapping in read_yaml_mappings(file) if "names" in mapping), None)
    except yaml.YAMLError:
        # A syntax error in an unrelated file, such as a CI config, must not stop the run.
        if re.search(rb"(?m)^\W*names\W*:", file.read_bytes()):
            raise
        return None


def _parse_metadata(file: Path, document: JsonObject) -> YoloMetadata:
    try:
        raw_names = document["names"]
        pairs = enumerate(raw_names) if isinstance(raw_names, list) else raw_names.items()
        names: dict[Id, str] = {int(id): str.strip(name) for id, name in pairs}
        count, keypoint_dims = map(int, document.get("kpt_shape") or (0, 3))
        flip_indices = [int(index) for index in document.get("flip_idx", [])]
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{file}: malformed names, kpt_shape or flip_idx") from error
    if keypoint_dims not in (2, 3) or (flip_indices and sorted(flip_indices) != list(range(count))):
        raise ValueError(f"{file}: kpt_shape and flip_idx do not describe keypoints")
    keypoint_names = _read_keypoint_names(document, count)
    return YoloMetadata(names, count, keypoint_dims, flip_indices or None, file, keypoint_names)


def _read_keypoint_names(document: JsonObject, count: int) -> list[list[str]]:
    """Parse `kpt_names`, which has a list for each class, or one list for all classes."""
    listed = document.get("kpt_names")
    lists = listed.values() if isinstance(listed, dict) else [listed]
    valid = [names for names in lists if isinstance(names, list) and len(names) == count]
    return [list(map(str, names)) for names in valid]
