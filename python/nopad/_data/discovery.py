"""Finds the images, labels and splits of a dataset in the layouts of docs/labels.md.

A `Source` is an annotation file or directory, together with the directory of its images.
"""

import json
import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

from nopad import _C
from nopad._data.labels.file_search import list_files
from nopad._data.labels.yolo_metadata import is_class_list
from nopad._data.sources import (
    NamedSources,
    Source,
    Splits,
    find_split_word,
    find_subdir,
    has_images,
    list_entries,
    list_files_in,
    list_image_stems,
    list_subdirs,
    parse_split_name,
    warn_unused,
)
from nopad._data.yaml_splits import has_split_keys, has_split_path, read_yaml_splits

# Annotation tools use these file stems or directory names for a dataset that has no splits.
_UNSPLIT_NAMES = {
    "",
    "default",
    "result",
    "instances",
    "labels",
    "annotations",
    "_annotations.coco",
}
_COCO_PREFIXES = ("instances", "person_keypoints")
_OTHER_COCO_PREFIXES = ("captions", "panoptic", "stuff", "image_info")
_MAX_DEPTH = 3
_SPLITS = ("train", "val", "test")
_LABEL_FILE_NAME = re.compile(r"(?i)\.(jsonl?|txt|xml|csv|zip|tar|tgz)(\.|$)")


def find_splits(data: Path, prefer_keypoints: bool = False) -> Splits:
    """Return the sources of "train", "val" and "test". Warn of any other label files."""
    if not data.exists():
        raise ValueError(f"{data}: no such file or directory")
    if data.is_file() and data.suffix.lower() not in (".yaml", ".yml"):
        raise ValueError(f"{data}: --data takes a data.yaml, or an unpacked export's directory")
    sources = read_yaml_splits(data) if data.is_file() else _search_tree(data, prefer_keypoints)
    if not sources:
        paths = (find_missing_split(data, split, {}) for split in _SPLITS)
        raise ValueError(
            f"{next(filter(None, paths), data)}: found no images with COCO, VOC or YOLO labels. "
            "Export it in one of those formats, or give --images and --annotations"
        )
    splits = {split: chosen for split in _SPLITS if (chosen := _select_split(sources, split))}
    used = [source for chosen in splits.values() for source in chosen]
    unused = [(name.lower(), source) for name, source in sources if source not in used]
    if "train" not in splits:
        # "trainval" includes the validation images, so it cannot be paired with "val".
        names = _UNSPLIT_NAMES if "val" in splits else _UNSPLIT_NAMES | {"trainval"}
        if unsplit := [source for name, source in unused if name in names or len(sources) == 1]:
            splits = {"train": _require_at_most_one(unsplit, "train")} | splits
    for name, source in unused:
        if source not in splits.get("train", ()) and (name != "trainval" or "train" not in splits):
            warn_unused(source.annotations, "it is not the train, val or test split")
    if not splits:
        raise ValueError(f"{data} has no train, val or test split: give --images and --annotations")
    return {split: _exclude_other_splits(split, splits) for split in splits}


def find_missing_split(data: Path, split: str, splits: Splits) -> Path | None:
    """If `splits` lacks `split`, return a file or directory whose name suggests that split."""
    if split in splits:
        return None
    if data.is_file():
        return data if has_split_path(data, split) else None
    directories = [data]
    for source in chain.from_iterable(splits.values()):
        for path in (source.annotations, source.images, source.names or data):
            directories += [parent for parent in path.parents if parent.is_relative_to(data)]
    for directory in dict.fromkeys(directories):
        image_stems = list_image_stems(directory)
        for path in list_entries(directory):
            if _is_named_for_split(path, split, image_stems):
                return path
    return None


def _is_named_for_split(path: Path, split: str, image_stems: set[str]) -> bool:
    if path.is_dir():  # a directory with report.html is the output of `nopad evaluate --report`
        return parse_split_name(path.name) == split and not (path / "report.html").exists()
    if path.suffix.lower() in (".yaml", ".yml"):
        return has_split_path(path, split)
    is_label_file = _LABEL_FILE_NAME.search(path.name) and path.stem not in image_stems
    if not is_label_file or find_split_word(path.name) != split:
        return False
    if not path.is_file():  # a broken symbolic link
        return True
    with path.open("rb") as stream:
        return stream.read(5) != b'{"AP"'  # the output of `nopad evaluate --json`


def _exclude_other_splits(split: str, splits: Splits) -> list[Source]:
    others = (source for name in splits if name != split for source in splits[name])
    paths = {path for source in others for path in (source.annotations, source.images)}
    excluded = tuple(sorted(filter(Path.is_dir, paths)))
    return [replace(source, excluded=excluded) for source in splits[split]]


def _select_split(sources: NamedSources, split: str) -> list[Source]:
    """Prefer an exact name to one such as "train_old". Only a data.yaml may list several."""
    exact_matches = [source for name, source in sources if parse_split_name(name) == split]
    if exact_matches and exact_matches[0].names:
        return exact_matches
    partial_matches = [source for name, source in sources if find_split_word(name) == split]
    return _require_at_most_one(exact_matches or partial_matches, split)


def _require_at_most_one(sources: list[Source], split: str) -> list[Source]:
    if len(sources) > 1:
        raise ValueError(
            f"{sources[0].annotations} and {sources[1].annotations} could both be the {split} "
            "split: remove one, or give --images and --annotations"
        )
    return sources


def _search_tree(root: Path, prefer_keypoints: bool, depth: int = 0) -> NamedSources:
    if yamls := list(filter(has_split_keys, list_files_in(root, ".yaml", ".yml"))):
        if len(yamls) > 1:
            raise ValueError(f"{root} has {yamls[0].name} and {yamls[1].name}: give one of them")
        return read_yaml_splits(yamls[0])
    sources = _search_directory(root, prefer_keypoints)
    found_splits = {parse_split_name(name) for name, _ in sources} - {None}
    directories = list_subdirs(root)
    for directory in directories:
        if find_split_word(directory.name) and parse_split_name(directory.name) not in found_splits:
            if nested := _search_directory(directory, prefer_keypoints):
                sources += [(directory.name, source) for _, source in nested]
            elif all(source.images != directory for _, source in sources) and has_images(directory):
                warn_unused(directory, "it has no labels")
    if sources:
        for directory in directories:
            is_used = any(_may_read_directory(source, directory) for _, source in sources)
            if not is_used and _search_directory(directory, False):
                warn_unused(directory, "it is not the train, val or test split")
    elif depth < _MAX_DEPTH:
        # An archive often unpacks into one subdirectory, perhaps next to a run's output directory.
        nested_roots = [path for path in directories if not (path / "checkpoint.pt").exists()]
        if len(nested_roots) == 1:
            return _search_tree(nested_roots[0], prefer_keypoints, depth + 1)
    return sources


def _may_read_directory(source: Source, directory: Path) -> bool:
    # A Darknet list may name images in any sibling directory.
    root = source.images if source.annotations.suffix == ".txt" else source.annotations
    paths = (source.annotations, source.images)
    return root == directory.parent or any(path.is_relative_to(directory) for path in paths)


def _search_directory(root: Path, prefer_keypoints: bool) -> NamedSources:
    voc_or_yolo = _find_voc(root) or _find_darknet(root) or _find_paired_files(root)
    coco_sources = _find_coco(root, prefer_keypoints)
    if voc_or_yolo and not any(_is_coco(source.annotations) for _, source in coco_sources):
        return voc_or_yolo
    if voc_or_yolo:
        labels = voc_or_yolo[0][1].annotations
        warn_unused(f"VOC or YOLO in {labels}", f"{coco_sources[0][1].annotations} is read")
    return coco_sources


def _find_coco(root: Path, prefer_keypoints: bool) -> NamedSources:
    files_by_prefix, prefixes = defaultdict(list), _COCO_PREFIXES + _OTHER_COCO_PREFIXES
    for directory in filter(None, (find_subdir(root, "annotations"), root)):
        stems, files = list_image_stems(directory), list_files_in(directory, ".json")
        for file in files:
            if _is_coco(file) or (file.stem not in stems and _is_malformed_coco(file, len(files))):
                matches = (prefix for prefix in prefixes if file.name.startswith(f"{prefix}_"))
                files_by_prefix[next(matches, "")].append(file)
    preferred = _COCO_PREFIXES[::-1] if prefer_keypoints else _COCO_PREFIXES
    prefix = next((prefix for prefix in preferred if prefix in files_by_prefix), _COCO_PREFIXES[0])
    images, sources = find_subdir(root, "images") or root, []
    for file in (*files_by_prefix[prefix], *files_by_prefix[""]):
        name = file.stem.removeprefix(f"{prefix}_")
        directory_names = [name, *filter(parse_split_name, reversed(re.split(r"[\W_]+", name)))][:2]
        # Prefer the split's subdirectory. A `file_name` may start with that subdirectory.
        subdirectory = find_subdir(images, *directory_names) or find_subdir(root, *directory_names)
        sources.append((name, Source(file, subdirectory or images)))
    return sources


def _is_coco(file: Path) -> bool:
    """Search both ends of `file`, since the sections of a large file may be in any order."""
    byte_count = 1 << 16
    with file.open("rb") as stream:
        start = stream.read(byte_count)
        stream.seek(max(file.stat().st_size - byte_count, 0))
        text = (start + stream.read()).replace(b"\0", b"")
    is_object = text.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{")
    return is_object and bool(re.search(rb'"(file_name|image_id)"\s*:', text))


def _is_malformed_coco(file: Path, json_count: int) -> bool:
    """Return whether `file` has the name of a COCO file, but is invalid JSON or incomplete."""
    name, parent = file.stem.lower(), file.parent.name.lower()
    is_unsplit = name in _UNSPLIT_NAMES or name == "trainval"
    may_be_labels = is_unsplit or parent == "annotations" or parse_split_name(parent)
    if not find_split_word(name) and not (may_be_labels and json_count == 1):
        return False
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return True
    return not document or (isinstance(document, dict) and "images" in document)


def _find_voc(root: Path) -> NamedSources:
    xml_directory = find_subdir(root, "annotations")
    if not xml_directory or not list_files(xml_directory, ".xml"):
        return []
    image_directory = find_subdir(root, "JPEGImages", "images") or root
    if image_sets := find_subdir(root, "ImageSets"):
        list_paths = list_files_in(find_subdir(image_sets, "Main") or image_sets, ".txt")
        # VOC also has a list for each class, such as "cat_train", which is not a split.
        suffixes = tuple(f"_{path.stem}" for path in list_paths if "_" not in path.stem)
        list_paths = [path for path in list_paths if not path.stem.endswith(suffixes)]
    else:
        list_paths = _find_image_lists(root)
    sources = [(path.stem, Source(path, image_directory)) for path in list_paths]
    return sources or _split_by_subdirectory(xml_directory, image_directory)


def _find_image_lists(root: Path) -> list[Path]:
    """Return the text files that are named for a split, except the labels of an image."""
    stems = {path.stem for path in list_entries(root) if _C.has_common_image_extension(path)}
    lists = (path for path in list_files_in(root, ".txt") if path.stem not in stems)
    return [path for path in lists if find_split_word(path.stem) and not is_class_list(path)]


def _find_darknet(root: Path) -> NamedSources:
    lists = _find_image_lists(root)
    if not any(parse_split_name(path.stem) for path in lists):
        return []
    return [(path.stem, Source(path, root)) for path in lists]


def _find_paired_files(root: Path) -> NamedSources:
    labels, images = find_subdir(root, "labels"), find_subdir(root, "images")
    if labels and images:
        return _split_by_subdirectory(labels, images)
    label_stems = {path.stem for path in list_files_in(root, ".xml", ".txt")}
    return [("", Source(root, root))] if label_stems & list_image_stems(root) else []


def _split_by_subdirectory(labels: Path, images: Path) -> NamedSources:
    directories = list_subdirs(labels)
    if not any(parse_split_name(path.name) for path in directories):
        return [("", Source(labels, images))] if list_entries(labels) else []
    names, stems = {path.name.lower() for path in directories}, list_image_stems(images)
    if files := [path for path in list_entries(labels) if path.stem in stems and path.is_file()]:
        warn_unused(files[0], "it is outside the split directories, as are the labels next to it")
    for directory in list_subdirs(images):
        if parse_split_name(directory.name) and directory.name.lower() not in names:
            warn_unused(directory, "it has no labels")
    return [
        (path.name, Source(path, find_subdir(images, path.name) or images)) for path in directories
    ]
