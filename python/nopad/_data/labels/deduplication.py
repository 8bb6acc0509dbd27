"""Merges duplicate images and duplicate annotations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nopad._data.labels.issue_counter import IssueCounter
from nopad._data.labels.types import Annotation, Id, LabeledDataset, LabeledImage


def merge_duplicates(datasets: Sequence[LabeledDataset], issues: IssueCounter) -> None:
    """Merge images by resolved path, and not by pixels, since video frames may be identical."""
    first_by_path: dict[Path, tuple[LabeledDataset, LabeledImage]] = {}
    for dataset in datasets:
        images, dataset.images = dataset.images, []
        for image in images:
            first_dataset, first_image = first_by_path.setdefault(
                image.file.resolve(), (dataset, image)
            )
            if first_image is image:
                dataset.images.append(image)
                continue
            issues("a duplicate image, which counts once", image.file)
            for item in image.annotations:
                name = dataset.categories[item.category]
                category = _find_or_add_category(first_dataset, item.category, name)
                first_image.annotations.append(replace(item, category=category))
            first_dataset.keypoint_count = first_dataset.keypoint_count or dataset.keypoint_count
    for dataset, image in first_by_path.values():
        image.annotations = _merge_boxes(image, dataset, issues)


def _find_or_add_category(dataset: LabeledDataset, id: Id, name: str) -> Id:
    if dataset.categories.get(id) != name:
        ids = (
            known_id for known_id, known_name in dataset.categories.items() if known_name == name
        )
        id = next(ids, f"{id} {name}" if id in dataset.categories else id)
        dataset.categories[id] = name
    return id


def _merge_boxes(
    image: LabeledImage, dataset: LabeledDataset, issues: IssueCounter
) -> list[Annotation]:
    kept: list[Annotation] = []
    indices_by_box: dict[tuple[float, ...], list[int]] = defaultdict(list)
    for item in image.annotations:
        indices = indices_by_box[tuple(round(value, 2) for value in item.box)]
        index = next(
            (index for index in indices if _is_duplicate(kept[index], item, dataset)), None
        )
        if index is None:
            indices.append(len(kept))
            kept.append(item)
            continue
        issues("a duplicate box, which counts once", f'{item.name} (image "{image.file.name}")')
        mask, keypoints = kept[index].mask or item.mask, kept[index].keypoints or item.keypoints
        kept[index] = replace(kept[index], mask=mask, keypoints=keypoints)
    return kept


def _is_duplicate(annotation: Annotation, candidate: Annotation, dataset: LabeledDataset) -> bool:
    """Compare two annotations with equal boxes. Different masks or keypoints mean two objects."""
    pairs = ((annotation.mask, candidate.mask), (annotation.keypoints, candidate.keypoints))
    return (
        dataset.categories[annotation.category] == dataset.categories[candidate.category]
        and annotation.is_crowd == candidate.is_crowd
        and all(not value or not other or value == other for value, other in pairs)
    )
