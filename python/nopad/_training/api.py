from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

from nopad._evaluation.evaluation import REPORT_FILE
from nopad._training.artifacts import has_report
from nopad._training.checkpoint import read_recorded_keywords
from nopad._training.custom_transform import Transform
from nopad._training.options import TrainOptions
from nopad._training.output_directory import BEST_FILE, CHECKPOINT_FILE, LAST_FILE, lock_directory
from nopad._training.run_builder import RunBuilder
from nopad._utils.distributed import init_distributed
from nopad._utils.paths import PathLike
from nopad._utils.threads import limit_threads_to_quota


def train(
    model: nn.Module | None = None,
    *,
    output: PathLike,
    transform: Transform | None = None,
    data: PathLike | None = None,
    val_fraction: float | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    annotations: PathLike | Sequence[PathLike] | None = None,
    val_annotations: PathLike | None = None,
    val_images: PathLike | None = None,
    classes: str | Sequence[str] | None = None,
    white: int | None = None,
    skip_bad_files: bool | None = None,
    crowds_as_objects: bool | None = None,
    arch: str | None = None,
    backbone: str | None = None,
    weights: PathLike | None = None,
    min_size: int | Sequence[int] | None = None,
    max_size: int | None = None,
    size_divisible: int | None = None,
    tile: int | None = None,
    detections_per_image: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    batch_pixels: int | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    schedule: str | None = None,
    warm_up: int | None = None,
    augment: str | Sequence[str] | None = None,
    freeze: str | Sequence[str] | None = None,
    precision: str | torch.dtype | None = None,
    ema: float | bool | None = None,
    patience: int | None = None,
    seed: int | None = None,
    resume: bool | None = None,
    checkpoint_minutes: float | None = None,
    save_half: bool | None = None,
    workers: int | None = None,
    device: str | torch.device | None = None,
) -> Path:
    """Train a detector, and return the path of the best model file.

    The keywords are the flags of `nopad train`, which docs/commands.md describes. None selects a
    flag's default or, with `resume`, the value that the checkpoint records.

    `model` is a wrapped model or a torchvision model, and is trained in place. Without one, `arch`
    and `weights` select the initial model. `transform(image, target)` runs after nopad's own
    augmentation and returns the new image and target, as torchvision's v2 transforms do.
    """
    keywords = {name: value for name, value in locals().items() if value is not None}
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable, got {type(transform).__name__}")
    options = TrainOptions.from_keywords(keywords)
    directory = options.output
    if options.resume and not options.annotations:
        options = _merge_recorded_keywords(directory, keywords)
    with (
        limit_threads_to_quota(),
        init_distributed(options.device) as world,
        lock_directory(directory) if world.is_main_process else nullcontext(),
    ):
        RunBuilder(options, world).build(model, transform).train()
    if has_report(directory):
        world.log(f"Wrote {directory / REPORT_FILE}")
    for name in (BEST_FILE, LAST_FILE):
        if (directory / name).exists():
            world.log(f"Wrote {directory / name}")
    return directory / (BEST_FILE if (directory / BEST_FILE).exists() else LAST_FILE)


def _merge_recorded_keywords(directory: Path, keywords: Mapping[str, object]) -> TrainOptions:
    recorded = read_recorded_keywords(directory / CHECKPOINT_FILE)
    if "data" in keywords:  # the dataset has moved, so the recorded paths are stale
        recorded |= dict.fromkeys(("images", "annotations", "val_images", "val_annotations"))
    elif "annotations" not in recorded:
        raise ValueError(f"{directory} has no checkpoint with recorded flags: pass all flags again")
    return TrainOptions.from_keywords({**recorded, **keywords})
