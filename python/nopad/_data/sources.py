"""`Source`, a pair of label and image paths, and helpers for split names and directories."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from nopad._data.labels.file_search import has_image_extension, list_files

_SPLIT_SYNONYMS = {"training": "train", "valid": "val", "validation": "val"}


@dataclass(frozen=True)
class Source:
    annotations: Path
    images: Path
    names: Path | None = None  # the data.yaml with the class names
    excluded: tuple[Path, ...] = ()  # the directories of other splits, which may be nested here


NamedSources = list[tuple[str, Source]]  # each source with its file name or YAML key
Splits = dict[str, list[Source]]  # by "train", "val" and "test"


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as "Validation" or "train2017", or None."""
    word = re.sub(r"[_-]?\d+$", "", name.lower())
    return word if word in ("train", "val", "test") else _SPLIT_SYNONYMS.get(word)


def find_split_word(name: str) -> str | None:
    """Return the last split that a word of `name` refers to, as in "sahi_train_split_val"."""
    words = re.split(r"[\W_]+", re.sub(r"(?i)train[\W_]val", "trainval", name))
    return next(filter(None, map(parse_split_name, reversed(words))), None)


def list_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if path.name != "__MACOSX")


def find_subdir(directory: Path, *names: str) -> Path | None:
    """Return the first subdirectory among `names` that exists, ignoring case."""
    by_name = {path.name.lower(): path for path in list_entries(directory) if path.is_dir()}
    return next((by_name[name.lower()] for name in names if name.lower() in by_name), None)


def list_subdirs(directory: Path) -> list[Path]:
    """Return the subdirectories that are not empty."""
    return [path for path in list_entries(directory) if path.is_dir() and list_entries(path)]


def list_files_in(directory: Path, *suffixes: str) -> list[Path]:
    paths = list_entries(directory)
    return [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]


def list_image_stems(directory: Path) -> set[str]:
    return {path.stem for path in list_entries(directory) if has_image_extension(path)}


def has_images(directory: Path) -> bool:
    return any(map(has_image_extension, list_files(directory)))


def warn_unused(path: object, reason: str) -> None:
    print(f"{path} is not used: {reason}", file=sys.stderr)
