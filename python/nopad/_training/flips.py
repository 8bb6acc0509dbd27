"""Decides whether images may be flipped, and which keypoints a flip exchanges."""

from collections.abc import Sequence

from nopad._data.labels import LabeledDataset
from nopad._data.laterality import find_lateral_name, pair_keypoints, swaps_pairs

FLIPS = ("flip", "vertical-flip")


def find_flip_conflict(
    datasets: Sequence[LabeledDataset], class_names: Sequence[str], has_keypoints: bool
) -> str | None:
    """Return the reason why a flipped image could have wrong labels, or None."""
    all_names = [name for dataset in datasets for name in dataset.categories.values()]
    if name := find_lateral_name(class_names, all_names):
        return f"the class {name!r} depends on left and right"
    if not has_keypoints:
        return None
    permutations = _list_permutations(datasets)
    if not all(permutation and swaps_pairs(permutation) for permutation in permutations):
        return "the keypoint names or flip_idx do not pair each left keypoint with a right one"
    if any(permutation != permutations[0] for permutation in permutations):
        return "the keypoint names or flip_idx pair left with right in more than one way"
    return None


def choose_keypoint_permutation(datasets: Sequence[LabeledDataset]) -> list[int] | None:
    """Return the permutation that swaps left and right keypoints, or None if there is none."""
    permutations = [permutation for permutation in _list_permutations(datasets) if permutation]
    return next(filter(swaps_pairs, permutations), None)


def _list_permutations(datasets: Sequence[LabeledDataset]) -> list[list[int] | None]:
    """List the permutations from keypoint names and YOLO's `flip_idx`. None means unpaired."""
    permutations: list[list[int] | None] = []
    for dataset in datasets:
        from_names = list(map(pair_keypoints, dataset.keypoint_names))
        if flip_indices := dataset.flip_indices:  # this also pairs names such as "p1" and "p2"
            permutations += [*filter(None, from_names), flip_indices]
            for names in dataset.keypoint_names:
                unpaired = (name for i, name in enumerate(names) if flip_indices[i] == i)
                if find_lateral_name(unpaired, names):
                    permutations.append(None)
        elif dataset.keypoint_count:
            permutations += from_names or [None]
    return permutations
