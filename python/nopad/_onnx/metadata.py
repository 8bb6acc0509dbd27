"""Parses the metadata that Ultralytics' and YOLOv5's exporters write as Python literals."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nopad._onnx.loader import MAX_IMAGE_SIZE
from nopad._onnx.views import Size

Version = tuple[int, ...]

_TASK_EXTRAS = {"detect": "none", "segment": "mask", "pose": "keypoints", "obb": "angle"}
_DEFAULT_SIZE = (640, 640)
_MAX_ENTRY_LENGTH = 1 << 20


@dataclass
class Metadata:
    names: list[str]  # Empty if unknown.
    size: Size
    extra: str | None  # The task's output besides boxes: a value of _TASK_EXTRAS. None if unknown.
    keypoint_count: int  # 0 if unknown.
    version: Version | None  # The Ultralytics release.


def read_metadata(entries: dict[str, str], class_names: Sequence[str] | None) -> Metadata:
    """Parse `entries`. If `class_names` is passed, the names in `entries` are not parsed."""
    task = entries.get("task") if "names" in entries else None
    if task == "classify":
        raise ValueError("the model is a classifier, not a detector: run it with nopad.Network")
    if task not in (None, *_TASK_EXTRAS):
        raise ValueError(f"the task must be one of {', '.join(_TASK_EXTRAS)}, got {task!r}")
    size = _read_pair(entries, "imgsz") or _DEFAULT_SIZE
    names = list(class_names) if class_names else _read_names(entries)
    keypoint_count, _ = _read_pair(entries, "kpt_shape") or (0, 0)
    return Metadata(
        names, size, _TASK_EXTRAS.get(task or ""), keypoint_count, _read_version(entries)
    )


def _read_names(entries: dict[str, str]) -> list[str]:
    names = _read_literal(entries, "names")
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[label] for label in range(len(names))]
    if names is not None and not isinstance(names, list):
        raise ValueError("metadata 'names' must be a list, or a dict with the keys 0, 1, 2, ...")
    return list(map(str, names or []))


def _read_version(entries: dict[str, str]) -> Version | None:
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", entries.get("version", ""))
    # Other exporters also write a version, but with another author.
    if not match or not entries.get("author", "Ultralytics").startswith("Ultralytics"):
        return None
    return tuple(map(int, match.groups()))


def _read_literal(entries: dict[str, str], key: str) -> object:
    try:
        return ast.literal_eval(entries[key][:_MAX_ENTRY_LENGTH]) if key in entries else None
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(f"metadata {key!r} is not a Python literal") from error


def _read_pair(entries: dict[str, str], key: str) -> tuple[int, int] | None:
    if (value := _read_literal(entries, key)) is None:
        return None
    match value if isinstance(value, list | tuple) else [value] * 2:
        case [int(a), int(b)] if 0 < a <= MAX_IMAGE_SIZE and 0 < b <= MAX_IMAGE_SIZE:
            return a, b
    raise ValueError(f"metadata {key!r} must be two integers from 1 to {MAX_IMAGE_SIZE}")
