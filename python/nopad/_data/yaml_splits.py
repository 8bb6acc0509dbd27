"""Reads the splits that a YOLO data.yaml names."""

from pathlib import Path

import yaml

from nopad._data.labels.file_search import parse_portable_path
from nopad._data.labels.yolo_metadata import read_document, read_yaml_mappings
from nopad._data.sources import (
    NamedSources,
    Source,
    find_subdir,
    has_images,
    parse_split_name,
    warn_unused,
)

_NULL_VALUES = ("", "~", "null", "None")


def has_split_keys(file: Path) -> bool:
    return any(map(parse_split_name, read_document(file) or ()))


def has_split_path(file: Path, split: str) -> bool:
    """Return whether a YAML file gives a path for `split`, even if the file has no class names."""
    try:
        items = [item for mapping in read_yaml_mappings(file) for item in mapping.items()]
    except (yaml.YAMLError, RecursionError):  # `read_document` reports a malformed data.yaml
        return False
    values = (value for key, value in items if parse_split_name(key) == split)
    return any(value and value not in (*_NULL_VALUES, "true", "false") for value in values)


def read_yaml_splits(file: Path) -> NamedSources:
    if not has_split_keys(file):
        raise ValueError(f"{file}: a data.yaml must have `names`, and `train` or `val`")
    document, sources = read_document(file) or {}, []
    dataset_root = str(document.get("path", "."))
    missing_entries, entry_by_path = [], dict[Path, str]()
    for key, value in document.items():
        if key in ("path", "names", "download"):
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str) or entry in _NULL_VALUES:
                continue
            if not parse_split_name(key) and not entry.endswith(".txt"):
                continue
            path = _resolve_entry(entry, file.parent, dataset_root)
            if path and (path.is_file() or has_images(path)):
                other = entry_by_path.setdefault(path.resolve(), entry)
                if _is_accidental_collision(entry, other, file.parent, dataset_root):
                    raise ValueError(f"{file}: {other} and {entry} both resolve to {path}")
                sources.append((key, _make_source(path, file)))
            elif parse_split_name(key):
                missing_entries.append((key, entry))
    # A missing val or test split is only a warning, unless another path of that split exists.
    required_splits = {"train", *(parse_split_name(key) for key, _ in sources)}
    for key, entry in missing_entries:
        if parse_split_name(key) in required_splits:
            raise ValueError(f"{file}: the {key} path {entry} is missing or has no images")
        warn_unused(f"{file}: the {key} path {entry}", "it is missing or has no images")
    return sources


def _is_accidental_collision(entry: str, other: str, directory: Path, base: str) -> bool:
    """Return whether two entries resolve to one path only because one of them was guessed."""
    paths = {parse_portable_path(entry), parse_portable_path(other)}
    roots = (directory / parse_portable_path(base), directory)
    exists = (any((root / path).exists() for root in roots) for path in paths)
    return len(paths) > 1 and not all(exists)


def _resolve_entry(entry: str, directory: Path, base: str) -> Path | None:
    """Find `entry`, which may be from another machine or have Roboflow's extra "../"."""
    path, root = parse_portable_path(entry), parse_portable_path(base)
    candidates = [directory / root / path, directory / path, directory / root.name / path]
    if path.parts[:1] == ("..",) and base == ".":
        candidates.insert(0, directory.joinpath(*(part for part in path.parts if part != "..")))
    for start in range(1, len(path.parts)):
        suffix = Path(*path.parts[start:])
        if str(suffix).lower() != "images":  # a bare "images" directory could belong to any split
            candidates.append(directory / suffix)
    return next((path for path in candidates if path.exists()), None)


def _make_source(images: Path, yaml_file: Path) -> Source:
    if images.is_file():
        return Source(images, images.parent, yaml_file)
    images = find_subdir(images, "images") or images
    for path in (images.absolute(), *images.absolute().parents):
        root = path.name.lower() == "images" and find_subdir(path.parent, "labels")
        if root and (labels := root / images.absolute().relative_to(path)).is_dir():
            return Source(labels, images, yaml_file)
    return Source(images, images, yaml_file)
