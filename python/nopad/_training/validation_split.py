"""Decides which images a run trains on, and which it validates on."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from nopad._data.class_names import match_class_names
from nopad._data.duplicates import find_identical_files
from nopad._data.holdout import choose_legacy_validation_images, choose_validation_images
from nopad._data.labels import Id, LabeledDataset, LabeledImage
from nopad._data.splits import hold_out, join_datasets, split_off
from nopad._training.options import DEFAULT_VAL_FRACTION, TrainOptions


class SplitOrigin(Enum):
    GIVEN = auto()  # the dataset's validation split, or --val-fraction
    DEFAULT = auto()  # an automatic holdout of DEFAULT_VAL_FRACTION
    TRAINING_IMAGES = auto()  # the training images, if there are too few for a holdout


class Split(NamedTuple):
    datasets: list[LabeledDataset]  # for training
    validation: LabeledDataset | None
    origin: SplitOrigin = SplitOrigin.GIVEN
    notices: tuple[str, ...] = ()


def choose_split(
    options: TrainOptions,
    datasets: list[LabeledDataset],
    validation: LabeledDataset | None,
    class_names: Sequence[str],
    is_legacy: bool,
) -> Split:
    """Choose the images to validate on. `validation` is the dataset's own split, if it has one."""
    if options.val_fraction == 0:
        return Split(datasets, validation)
    if is_legacy and options.val_fraction and not validation:
        images = choose_legacy_validation_images(datasets, options.val_fraction, options.seed)
        return Split(*split_off(datasets, images))
    notices: tuple[str, ...] = ()
    if validation:
        if reason := _find_unusable_reason(validation, datasets, class_names, bool(options.data)):
            notices = (f"{validation.source} is not used for validation: {reason}.",)
        elif options.val_fraction:
            raise ValueError(
                f"--val-fraction conflicts with the validation set {validation.source}"
            )
        else:
            return _remove_leaked_images(datasets, validation, class_names)
    if options.val_fraction:
        split = hold_out(datasets, options.val_fraction, options.seed)
        if _find_present_classes([split[1]], class_names):
            return Split(*split, SplitOrigin.GIVEN, notices)
    elif (image_count := sum(len(data.images) for data in datasets)) * DEFAULT_VAL_FRACTION >= 1:
        images = choose_validation_images(datasets, DEFAULT_VAL_FRACTION, options.seed)
        split = split_off(datasets, images)
        if _find_present_classes([split[1]], class_names):
            notice = (
                f"Validating on {len(split[1].images)} of the {image_count} images, held out as "
                f"by --val-fraction {DEFAULT_VAL_FRACTION} --seed {options.seed}."
            )
            return Split(*split, SplitOrigin.DEFAULT, (*notices, notice))
    notice = (
        "Validating on the training images, since too few distinct images have objects for a "
        "holdout. The metrics will be optimistic."
    )
    return Split(datasets, join_datasets(datasets), SplitOrigin.TRAINING_IMAGES, (*notices, notice))


def select_objects(dataset: LabeledDataset, class_names: Sequence[str]) -> list[LabeledImage]:
    """Return the images of `dataset` with only the objects of `class_names`, and no crowds."""
    ids = _match_categories(dataset, class_names)
    images = []
    for image in dataset.images:
        objects = [item for item in image.annotations if item.category in ids and not item.is_crowd]
        images.append(replace(image, annotations=objects))
    return images


def _match_categories(dataset: LabeledDataset, class_names: Sequence[str]) -> set[Id]:
    indices = match_class_names(dataset.categories.values(), class_names)
    return {id for id, index in zip(dataset.categories, indices, strict=True) if index is not None}


def _find_present_classes(
    datasets: Sequence[LabeledDataset], class_names: Sequence[str]
) -> set[str]:
    return {
        dataset.categories[item.category]
        for dataset in datasets
        for image in select_objects(dataset, class_names)
        for item in image.annotations
    }


def _find_leaked_images(
    datasets: Sequence[LabeledDataset], validation: LabeledDataset
) -> list[LabeledImage]:
    """Return the training images whose files are also in `validation`, under any name."""
    images = [image for dataset in datasets for image in dataset.images]
    val_files = (image.file for image in validation.images)
    files = set(find_identical_files((image.file for image in images), val_files))
    return [image for image in images if image.file in files]


def _find_unusable_reason(
    validation: LabeledDataset,
    datasets: Sequence[LabeledDataset],
    class_names: Sequence[str],
    uses_data_flag: bool,
) -> str | None:
    """Return the reason why `validation` cannot be used to select the best epoch, or None."""
    # A split with none of the classes is an error, which `check_evaluable` reports.
    is_empty = not _find_present_classes([validation], class_names)
    if is_empty and _match_categories(validation, class_names):
        return "the split has no object to score"
    # Ultralytics requires a `val` key, so the data.yaml of an unsplit set repeats `train` there.
    training_files = {image.file.resolve() for dataset in datasets for image in dataset.images}
    if uses_data_flag and training_files == {image.file.resolve() for image in validation.images}:
        return "its images are the training images"
    return None


def _remove_leaked_images(
    datasets: list[LabeledDataset], validation: LabeledDataset, class_names: Sequence[str]
) -> Split:
    """Remove validation images from `datasets`, unless that drops a class or over half of them."""
    leaks = _find_leaked_images(datasets, validation)
    if leaks and 2 * len(leaks) <= sum(len(dataset.images) for dataset in datasets):
        remaining, _ = split_off(datasets, leaks)
        present_classes = _find_present_classes(datasets, class_names)
        if _find_present_classes(remaining, class_names) == present_classes:
            notice = (
                f"{len(leaks)} training images are left out, since they are also validation "
                f"images, such as {leaks[0].file}."
            )
            return Split(remaining, validation, notices=(notice,))
    return Split(datasets, validation)
