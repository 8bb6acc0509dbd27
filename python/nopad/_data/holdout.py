"""Chooses the images of a training set that are held out for validation."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nopad._data.duplicates import get_original_name, group_by_key, merge_copies
from nopad._data.labels import LabeledDataset, LabeledImage


@dataclass(eq=False)
class _DuplicateGroup:
    """An image and its near-duplicates, which must all go to the same split."""

    dataset_index: int
    images: list[LabeledImage] = field(default_factory=list)
    class_names: set[str] = field(default_factory=set)


def choose_validation_images(
    datasets: Sequence[LabeledDataset], fraction: float, seed: int
) -> list[LabeledImage]:
    """Return about `fraction` of each dataset. Near-duplicates count as one group."""
    groups = _group_duplicates(datasets)
    dataset_group_counts = Counter(group.dataset_index for group in groups)
    quotas = {
        index: _compute_quota(count, fraction) for index, count in dataset_group_counts.items()
    }
    candidates = _shuffle_groups(groups, seed)
    # Groups with many duplicates are tried last, since they would make the holdout too large.
    image_count = sum(len(group.images) for group in groups)
    max_group_size = max(fraction * image_count, 2 * image_count / len(groups))
    candidates.sort(key=lambda group: len(group.images) > max_group_size)
    class_counts = Counter(name for group in groups for name in group.class_names)
    held_out_counts: Counter[str] = Counter()
    held_out: dict[_DuplicateGroup, None] = {}

    def try_to_hold_out(group: _DuplicateGroup) -> bool:
        # Each class keeps at least half of its expected number of training groups.
        is_needed = any(
            class_counts[name] - held_out_counts[name] - 1 < class_counts[name] * (1 - fraction) / 2
            for name in group.class_names
        )
        if is_needed or group in held_out or not quotas[group.dataset_index]:
            return False
        held_out[group] = None
        quotas[group.dataset_index] -= 1
        held_out_counts.update(group.class_names)
        return True

    # First cover the most frequent class, and each class with count * fraction >= 1.
    max_count = max(class_counts.values(), default=0)
    for count, name in sorted((count, name) for name, count in class_counts.items()):
        if not held_out_counts[name] and (count * fraction >= 1 or count == max_count):
            for group in candidates:
                if name in group.class_names and try_to_hold_out(group):
                    break
    for group in candidates:
        try_to_hold_out(group)
    return [image for group in held_out for image in group.images]


def choose_legacy_validation_images(
    datasets: Sequence[LabeledDataset], fraction: float, seed: int
) -> list[LabeledImage]:
    """Return the images that early releases held out, which depend only on the file names."""
    images = []
    for dataset in datasets:
        hashes = [_hash_name(image, seed) for image in dataset.images]
        chosen = set(sorted(set(hashes))[: _compute_quota(len(set(hashes)), fraction)])
        images += [
            image for image, key in zip(dataset.images, hashes, strict=True) if key in chosen
        ]
    return images


def _compute_quota(count: int, fraction: float) -> int:
    """Return how many of `count` groups to hold out. At least one stays for training."""
    return min(max(round(fraction * count), 1), count - 1)


def _hash_name(image: LabeledImage, seed: int) -> bytes:
    return hashlib.sha256(ascii((seed, get_original_name(image.file))).encode()).digest()


def _group_duplicates(datasets: Sequence[LabeledDataset]) -> list[_DuplicateGroup]:
    entries = [(index, image) for index, dataset in enumerate(datasets) for image in dataset.images]
    group_ids = group_by_key([(index, get_original_name(image.file)) for index, image in entries])
    group_ids = merge_copies(group_ids, [image.file for _, image in entries])
    groups: dict[int, _DuplicateGroup] = {}
    for group_id, (dataset_index, image) in zip(group_ids.tolist(), entries, strict=True):
        group = groups.setdefault(group_id, _DuplicateGroup(dataset_index))
        group.images.append(image)
        ids = {item.category for item in image.annotations if not item.is_crowd}
        group.class_names |= {datasets[dataset_index].categories[id] for id in ids}
    return list(groups.values())


def _shuffle_groups(groups: Sequence[_DuplicateGroup], seed: int) -> list[_DuplicateGroup]:
    """Shuffle each dataset by a hash of file names, not of paths, and interleave the datasets."""
    by_dataset = defaultdict(list)
    for group in sorted(groups, key=lambda group: _hash_name(group.images[0], seed)):
        by_dataset[group.dataset_index].append(group)
    quantiles = {
        group: rank / len(ordered)
        for ordered in by_dataset.values()
        for rank, group in enumerate(ordered)
    }
    return sorted(groups, key=quantiles.__getitem__)
