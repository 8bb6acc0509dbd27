"""Reads, joins and splits datasets."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from nopad._data.class_names import canonicalize_names
from nopad._data.holdout import choose_validation_images
from nopad._data.labels import LabeledDataset, LabeledImage, ReadOptions, read_labels
from nopad._data.labels.deduplication import merge_duplicates
from nopad._data.labels.issue_counter import IssueCounter
from nopad._data.sources import Source


def read_sources(sources: Sequence[Source], defaults: ReadOptions) -> list[LabeledDataset]:
    """Read each (annotations, images) pair, then unify class names and merge duplicate images."""
    datasets = []
    for source in sources:
        options = replace(defaults, names=source.names, excluded=source.excluded)
        datasets.append(read_labels(source.annotations, source.images, options))
    if len(datasets) > 1:
        known_names: list[str] = []
        for dataset in datasets:
            names = canonicalize_names(dataset.categories.values(), known_names)
            dataset.categories = dict(zip(dataset.categories, names, strict=True))
            known_names += names
        merge_duplicates(datasets, duplicates := IssueCounter())
        for line in duplicates.format_lines():
            print(f"The datasets have {line}", file=sys.stderr)
    return datasets


def hold_out(
    datasets: Sequence[LabeledDataset], fraction: float, seed: int
) -> tuple[list[LabeledDataset], LabeledDataset]:
    """Return the training datasets, and a validation set of about `fraction` of their images."""
    images = choose_validation_images(datasets, fraction, seed)
    if not images:
        raise ValueError(f"--val-fraction: {datasets[0].source} has too few distinct images")
    return split_off(datasets, images)


def split_off(
    datasets: Sequence[LabeledDataset], images: Sequence[LabeledImage]
) -> tuple[list[LabeledDataset], LabeledDataset]:
    """Return `datasets` without `images`, and one dataset of those images."""
    removed_image_ids = set(map(id, images))
    remaining, removed = [], []
    for dataset in datasets:
        kept = [image for image in dataset.images if id(image) not in removed_image_ids]
        selected = [image for image in dataset.images if id(image) in removed_image_ids]
        remaining.append(replace(dataset, images=kept))
        removed.append(replace(dataset, images=selected))
    return remaining, join_datasets(removed)


def join_datasets(datasets: Sequence[LabeledDataset]) -> LabeledDataset:
    """Concatenate `datasets`, using the class names as category ids."""
    if len(datasets) == 1:
        return datasets[0]
    merged = replace(datasets[0], categories={}, images=[], files=[], has_zero_based_ids=False)
    for dataset in datasets:
        names = dataset.categories
        merged.categories |= {name: name for name in names.values()}
        merged.files += dataset.files
        merged.keypoint_count = merged.keypoint_count or dataset.keypoint_count
        for image in dataset.images:
            items = [replace(item, category=names[item.category]) for item in image.annotations]
            merged.images.append(replace(image, annotations=items))
    return merged
