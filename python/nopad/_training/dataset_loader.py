"""Reads the training and validation datasets that the options name."""

import math
from collections.abc import Sequence

from nopad._data.discovery import find_missing_split, find_splits
from nopad._data.labels import LabeledDataset, LabeledImage, ReadOptions
from nopad._data.sources import Source, warn_unused
from nopad._data.splits import join_datasets, read_sources
from nopad._training.checkpoint import Checkpoint
from nopad._training.model_factory import ModelFactory
from nopad._training.options import TrainOptions


def read_datasets(
    options: TrainOptions, factory: ModelFactory, checkpoint: Checkpoint | None
) -> tuple[list[LabeledDataset], LabeledDataset | None]:
    """Return the training datasets, and the validation split if the data has one."""
    train_sources, val_sources = _find_sources(options, factory.has_keypoints)
    if checkpoint and checkpoint.config.has_legacy_defaults and options.data:
        saved_config = checkpoint.config  # `validation_digest` is recorded only if `weights` is
        if options.val_fraction or (saved_config.weights and not saved_config.validation_digest):
            val_sources = []  # the run started without a validation split, so it gets none now
    # `white` is the pixel value that maps to 1.0. A new run sets it later, so inf is a placeholder.
    white = checkpoint.model.white if checkpoint else math.inf
    read_options = ReadOptions(
        factory.channels, options.skip_bad_files, options.crowds_as_objects, white
    )
    datasets = read_sources(train_sources, read_options)
    return datasets, join_datasets(read_sources(val_sources, read_options)) if val_sources else None


def _find_sources(options: TrainOptions, has_keypoints: bool) -> tuple[list[Source], list[Source]]:
    """Return the sources for training, and those for validation."""
    images, annotations = options.images or [], options.annotations or []
    if options.data:
        if images or annotations or options.val_images or options.val_annotations:
            raise ValueError(
                "--data cannot be combined with --images, --annotations, --val-images or "
                "--val-annotations"
            )
        splits = find_splits(options.data, has_keypoints)
        for split in ("train", "val"):
            if path := find_missing_split(options.data, split, splits):
                warn_unused(f"The {split} split of {path}", "no labeled images were found there")
        if "train" not in splits:
            raise ValueError(f"{options.data} has no train split, only {', '.join(splits)}")
        return splits["train"], splits.get("val", [])
    if not images and not annotations:
        raise ValueError("give --data, or --images and --annotations")
    if len(images) != len(annotations):
        raise ValueError(f"got {len(images)} --images for {len(annotations)} --annotations")
    val_sources = []
    if options.val_annotations:
        val_sources.append(Source(options.val_annotations, options.val_images or images[0]))
    elif options.val_images:
        raise ValueError("--val-images needs --val-annotations")
    return list(map(Source, annotations, images)), val_sources


def estimate_white_level(images: Sequence[LabeledImage]) -> float | None:
    """Return the 98th percentile of the images' full-scale values, rounded to a power of two.

    Return None if no image has over 8 bits.
    """
    levels = sorted(image.estimated_white_level for image in images if image.estimated_white_level)
    return 2.0 ** round(math.log2(levels[-1 - len(levels) // 50])) if levels else None
