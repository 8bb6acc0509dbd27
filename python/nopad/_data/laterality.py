"""Finds the class names and keypoint names that refer to a left or a right side."""

import re
from collections.abc import Container, Iterable, Sequence

from nopad._data.class_names import fold_text

# These words mean left or right. The first alternatives also match inside "noleftturn".
_SIDE_WORDS = re.compile(
    r"left|right|clockwise|左|右|왼쪽|오른쪽|"
    r"\b(rechts|gauche|droite|izquierd[ao]|derecha|sinistr[ao]|destr[ao]|esquerd[ao]|direita)\b"
)
_FALSE_MATCHES = re.compile(
    r"upright|copy ?right|(b|f|sp|out|al|down|birth|forth)right|\b(play|wheel|mill|ship)?wright|"
    r"right(eous|ful|s\b)|right (whale|angle|triangle)|\bcleft|left ?overs?\b"
)
# The patterns below match only if the opposite name exists too, such as "r eye" for "l eye".
_BODY_PARTS = "eye|ear|hand|arm|leg|foot|knee|hip|elbow|wrist|ankle|shoulder|paw|wing"
_ABBREVIATION_CONTEXTS = (
    r"\b{}\b",
    rf"\b{{}}(?=(?:h|hs|t|f|{_BODY_PARTS})\b)",  # "lh", "lhs", "lt", "lf", "leye"
    r"(?<=\b[bfrt]){}\b",  # back, front, rear and top, as in "fl"
)
_OPPOSITES = (
    ("left", "right", "{}"),
    ("左", "右", "{}"),
    ("links", "rechts", r"\b{}\b"),
    ("port", "starboard", r"\b{}\b"),
    ("cw", "ccw", r"\b{}\b"),
    *(("l", "r", context) for context in _ABBREVIATION_CONTEXTS),
)


def find_lateral_name(names: Iterable[str], all_names: Iterable[str]) -> str | None:
    """Return the first of `names` that refers to a side. Its opposite may be in `all_names`."""
    known = set(map(_normalize_words, all_names))
    for name in names:
        words = _normalize_words(name)
        if _has_side_word(words) or _find_opposite(words, known):
            return name
    return None


def pair_keypoints(names: Sequence[str]) -> list[int] | None:
    """Return the index that each keypoint has in a mirror image, if `names` determine it."""
    indices = {_normalize_words(name): index for index, name in enumerate(names)}
    if len(indices) < len(names):
        return None
    permutation = []
    for words, index in indices.items():
        opposite = _find_opposite(words, indices)
        if opposite is None and (_has_side_word(words) or {"l", "r"} & set(words.split())):
            return None
        permutation.append(index if opposite is None else indices[opposite])
    return permutation if swaps_pairs(permutation) else None


def swaps_pairs(permutation: Sequence[int]) -> bool:
    """Return whether `permutation` is its own inverse, and not the identity."""
    identity = list(range(len(permutation)))
    return list(permutation) != identity and [permutation[i] for i in permutation] == identity


def _normalize_words(name: str) -> str:
    """Turn "LEye_2" into "l eye 2"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+|\d+", fold_text(spaced)))


def _has_side_word(words: str) -> bool:
    return bool(_SIDE_WORDS.search(_FALSE_MATCHES.sub(" ", words)))


def _find_opposite(words: str, known: Container[str]) -> str | None:
    opposites = (_swap_sides(words, *sides) for sides in _OPPOSITES)
    return next((other for other in opposites if other != words and other in known), None)


def _swap_sides(words: str, left: str, right: str, regex_template: str) -> str:
    pattern = regex_template.format(f"(?:{left}|{right})")
    return re.sub(pattern, lambda side: right if side[0] == left else left, words)
