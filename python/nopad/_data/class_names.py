"""Matches class names across spellings, by the rules of detection/class_names.h."""

import unicodedata
from collections.abc import Iterable

from nopad import _C


def fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for all spellings of `name`."""
    return _C.normalize_class_name(name, fold_text)


def match_class_names(names: Iterable[str], known_names: Iterable[str]) -> list[int | None]:
    """Return each name's index in `known_names`, or None if it has no unique match."""
    return _C.match_class_names(list(names), list(known_names), fold_text)


def canonicalize_names(names: Iterable[str], known_names: Iterable[str]) -> list[str]:
    """Replace each name by its match in `known_names`, unless `names` already contains that."""
    names, known_names = list(names), list(known_names)
    used_names = set(names)
    return [
        name if index is None or known_names[index] in used_names else known_names[index]
        for name, index in zip(names, match_class_names(names, known_names), strict=True)
    ]
