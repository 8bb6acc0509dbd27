"""Assigns common category ids to directories of YOLO labels that have their own class lists."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from nopad._data.class_names import canonicalize_names, match_class_names
from nopad._data.labels.types import Id
from nopad._data.labels.validator import DatasetValidator
from nopad._data.labels.yolo_metadata import YoloMetadata, read_class_lists


@dataclass(frozen=True)
class ClassIdMap:
    metadata: YoloMetadata
    ids: dict[Id, Id]  # from the directory's class ids to the dataset's; empty if they are equal


def build_class_id_maps(
    validator: DatasetValidator, shared: YoloMetadata, directories: Iterable[Path]
) -> dict[Path, ClassIdMap]:
    """Map each directory's ids by its nearest class list. `shared` is the dataset-wide list."""
    source, categories = validator.dataset.source.resolve(), validator.dataset.categories
    categories |= shared.names
    read_cached = cache(partial(read_class_lists, validator))
    nearest = {}
    for directory in directories:
        parents = _list_search_directories(directory.resolve(), source, shared)
        class_lists = (info for parent in parents for info in read_cached(parent).values())
        nearest[directory] = next(class_lists, None)
    id_maps: dict[Path | None, ClassIdMap] = {None: ClassIdMap(shared, {})}
    for local in filter(None, nearest.values()):
        if local.file not in id_maps:
            id_maps[local.file] = _map_class_ids(validator, shared, local)
    unlisted = next((directory for directory, local in nearest.items() if not local), None)
    is_in_parent = shared.file and source.is_relative_to(shared.file.parent)
    is_remapped = any(old != new for id_map in id_maps.values() for old, new in id_map.ids.items())
    if unlisted and is_remapped and not (validator.options.names or is_in_parent):
        raise ValueError(f"{unlisted} needs its own class list, since the other lists disagree")
    return {path: id_maps[local.file if local else None] for path, local in nearest.items()}


def _list_search_directories(directory: Path, source: Path, shared: YoloMetadata) -> list[Path]:
    """Return `directory` and its parents, up to the shared class list or else up to `source`."""
    paths = [directory, *directory.parents]
    if shared.file and (top := shared.file.parent.resolve()) in paths:
        return paths[: paths.index(top) + 1]
    return paths[: paths.index(source) + 1 if source in paths else 3]


def _map_class_ids(
    validator: DatasetValidator, shared: YoloMetadata, local: YoloMetadata
) -> ClassIdMap:
    categories = validator.dataset.categories
    spellings = canonicalize_names(local.names.values(), categories.values())
    names = dict(zip(local.names, spellings, strict=True))
    if local.file == shared.file or (shared.names and names.items() <= shared.names.items()):
        return ClassIdMap(shared if shared.keypoint_count >= local.keypoint_count else local, {})
    if validator.options.names:
        shared_ids = list(shared.names)
        matches = match_class_names(spellings, shared.names.values())
        pairs = zip(names, matches, strict=True)
        if all(index is None or shared_ids[index] == local_id for local_id, index in pairs):
            return ClassIdMap(shared, {})  # the data.yaml only renames classes
        # The labels may have been renumbered since the local list was written.
        is_sibling = local.file and local.file.parent == validator.options.names.parent.resolve()
        if is_sibling or None in matches:
            raise ValueError(
                f"{local.file} and {shared.file} number the classes differently: remove the one "
                "that the labels do not follow"
            )
    validator.log(f"class names are also from {local.file}")
    id_by_name = {name: id for id, name in categories.items()}
    for local_id, name in names.items():
        if name not in id_by_name:
            id_by_name[name] = 1 + max(map(int, categories)) if local_id in categories else local_id
            categories[id_by_name[name]] = name
    ids = {local_id: id_by_name[name] for local_id, name in names.items()}
    return ClassIdMap(local if local.keypoint_count else replace(shared, names=local.names), ids)
