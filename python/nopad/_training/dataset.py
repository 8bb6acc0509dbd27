"""Selects the classes and annotations that a run trains on."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from nopad._data.class_names import match_class_names
from nopad._data.labels import Id, LabeledDataset, LabeledImage
from nopad._data.labels.issue_counter import IssueCounter
from nopad._serialization.files import normalize_category_id
from nopad._training.flips import choose_keypoint_permutation


@dataclass(frozen=True)
class TrainingSet:
    images: list[LabeledImage]  # each annotation's `category` is a class index of the model
    has_masks: bool
    keypoint_count: int
    flip_indices: list[int] | None  # the keypoint permutation of a mirrored image
    channels: int
    white: float | None = None  # the pixel value that maps to 1.0 in images over 8 bits


def compute_digest(
    images: Sequence[LabeledImage], has_masks: bool = False, has_keypoints: bool = False
) -> str:
    """Hash the file names and annotations, so that --resume can detect a changed dataset."""
    digest = hashlib.sha256()
    for image in images:
        boxes = [(item.category, *map(float, item.box)) for item in image.annotations]
        digest.update(ascii((image.file.name, boxes)).encode())
        if has_masks or has_keypoints:
            for item in image.annotations:
                values = (item.is_crowd, has_masks and item.mask, has_keypoints and item.keypoints)
                digest.update(ascii(values).encode())
    return digest.hexdigest()


def choose_classes(
    datasets: Sequence[LabeledDataset], requested: Sequence[str] | None
) -> dict[str, Id]:
    """Map each class name to its category id, in label order. Equal names are one class."""
    classes: dict[str, Id] = {}
    for dataset in datasets:
        used_ids = {item.category for image in dataset.images for item in image.annotations}
        # Some tools add an unused category with the same name as a used one.
        id_by_name = {name: id for id, name in dataset.categories.items() if id in used_ids}
        for id, name in dataset.categories.items():
            classes.setdefault(name, id_by_name.get(name, id))
            if id in used_ids and id != id_by_name[name]:
                message = f"ids {id} and {id_by_name[name]} are one class, as both are {name!r}"
                print(f"{dataset.source}: {message}", file=sys.stderr)
    names, selected = list(classes), []
    for name, index in zip(requested or (), match_class_names(requested or (), names), strict=True):
        if index is None:
            raise ValueError(f"--classes: there is no category {name!r} among {names}")
        selected.append(names[index])
    return _make_ids_unique(
        {name: normalize_category_id(classes[name]) for name in selected or names}
    )


def _make_ids_unique(classes: dict[str, Id]) -> dict[str, Id]:
    """Renumber colliding ids from different datasets. The first class with an id keeps it."""
    used_ids = {str(id) for id in classes.values()}
    free_ids = (id for id in count(1) if str(id) not in used_ids)
    name_by_id: dict[str, str] = {}
    for name, id in classes.items():
        if (first_name := name_by_id.setdefault(str(id), name)) != name:
            classes[name] = next(free_ids)
            message = f"Class {name!r} gets the id {classes[name]}, since {first_name!r} has {id}."
            print(message, file=sys.stderr)
    return classes


def count_keypoints(datasets: Sequence[LabeledDataset]) -> int:
    counts = {
        dataset.keypoint_count: dataset.source for dataset in datasets if dataset.keypoint_count
    }
    if len(counts) > 1:
        raise ValueError(f"the datasets have different numbers of keypoints: {counts}")
    return max(counts, default=0)


def build_training_set(
    datasets: Sequence[LabeledDataset],
    class_names: Sequence[str],
    has_masks: bool,
    has_keypoints: bool,
    channels: int = 3,
    first_label: int = 1,
) -> TrainingSet:
    """Keep the usable annotations. An image that is left without any stays as background."""
    label_by_name = {name: label for label, name in enumerate(class_names, first_label)}
    images, hint = [], ""
    for dataset in datasets:
        skipped = IssueCounter()
        for image in dataset.images:
            images.append(replace(image, annotations=[]))
            for item in image.annotations:
                location = f'{item.name} (image "{image.file.name}")'
                label = label_by_name.get(dataset.categories[item.category])
                if label is None:
                    skipped("an object outside --classes", location)
                elif item.is_crowd:
                    skipped("a crowd or difficult object (see --crowds-as-objects)", location)
                    if item.mask or not has_masks:
                        hint = ": pass --crowds-as-objects"
                elif has_masks and not item.mask:
                    skipped("an object without a mask", location)
                else:
                    images[-1].annotations.append(replace(item, category=label))
        for line in skipped.format_lines():
            print(f"{dataset.source}: skipped {line}", file=sys.stderr)
    if not any(image.annotations for image in images):
        required = "mask" if has_masks else "box"
        raise ValueError(f"the annotations have no {required} to learn from{hint}")
    flip_indices = choose_keypoint_permutation(datasets)
    keypoint_count = count_keypoints(datasets) if has_keypoints else 0
    return TrainingSet(images, has_masks, keypoint_count, flip_indices, channels)
