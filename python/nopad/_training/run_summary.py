"""Formats the header of a run and its estimated remaining time."""

import time
from collections.abc import Sequence

import torch

from nopad._models.model import Model
from nopad._training.config import TrainConfig
from nopad._training.model_factory import ModelFactory
from nopad._utils.distributed import DistributedContext

_MAX_LISTED_NAMES = 12


def format_run_header(
    factory: ModelFactory, model: Model, config: TrainConfig, world: DistributedContext
) -> str:
    parameter_millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    origin = {"imagenet": " from ImageNet", "coco": " from COCO", "none": " from random weights"}
    name = " with ".join(filter(None, (factory.arch, factory.backbone)))
    name = (name or factory.weights or "the checkpoint's") + origin.get(factory.weights or "", "")
    augmentations = [*config.augment, "your transform"] if config.has_transform else config.augment
    size_origin = ", chosen from the labels" if factory.anchor_config else ""
    lines = {
        "Model": f"{name}, with {parameter_millions:.1f} million weights",
        "Size": _format_size(config) + size_origin,
        "Anchors": _format_anchors(factory, model),
        "Classes": _format_classes(factory.kept_classes, model),
        "Frozen": ", ".join(config.freeze or ()),
        "Augmentation": ", ".join(augmentations) or "none",
        "Device": _format_device(world),
    }
    return "\n".join(f"{title}: {text}" for title, text in lines.items() if text)


def _format_size(config: TrainConfig) -> str:
    if config.fixed_size:
        size = f"{config.fixed_size[1]} x {config.fixed_size[0]}"
    elif config.letterbox_size and len(set(config.letterbox_size)) > 1:
        size = f"at most {config.letterbox_size[1]} x {config.letterbox_size[0]}, as exported"
    elif config.min_size[-1] >= config.max_size:
        size = f"a long side of {config.max_size}"
    else:
        size = f"a short side of {config.min_size[-1]} and a long side of at most {config.max_size}"
    return size + (f", for tiles of {config.tile}" if config.tile else "")


def _format_anchors(factory: ModelFactory, model: Model) -> str:
    if not factory.anchor_config or model.family != "rcnn":
        return ""
    levels = factory.anchor_config.anchors_by_level
    ratios = ", ".join(f"{ratio:g}" for ratio in factory.anchor_config.aspect_ratios)
    return f"{levels[0][0]} to {levels[-1][-1]} pixels, with heights of {ratios} times the width"


def _format_classes(kept: Sequence[str] | None, model: Model) -> str:
    if kept is None:
        return ""
    new = [name for name in (model.class_names or [])[model.first_label :] if name not in kept]
    groups = {"keep their weights": kept, "are new to the model": new}
    parts = []
    for status, names in groups.items():
        listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
        if len(names) > _MAX_LISTED_NAMES:
            listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
        if names:
            parts.append(f"these {status}: {listed}")
    return "; ".join(parts)


def _format_device(world: DistributedContext) -> str:
    detail = f"threads: {torch.get_num_threads()}"
    if world.device.type == "cuda":
        detail = torch.cuda.get_device_name(world.device)
    processes = f", in each of {world.size} processes" if world.size > 1 else ""
    return f"{world.device} ({detail}){processes}"


class EtaEstimator:
    """Estimates the remaining time from this process's speed. Progress is in epochs."""

    def __init__(self, total: int) -> None:
        self._total, self._start_time = total, time.monotonic()
        self._initial: float | None = None

    def set_initial_progress(self, progress: float) -> None:
        if self._initial is None:
            self._initial = progress

    def format_remaining(self, progress: float) -> str:
        if self._initial is None or not self._initial < progress < self._total:
            return ""
        elapsed = time.monotonic() - self._start_time
        seconds = elapsed / (progress - self._initial) * (self._total - progress)
        if seconds < 100:
            return f", {seconds:.0f} s left"
        if seconds < 6000:
            return f", {seconds / 60:.0f} min left"
        return f", {seconds / 3600:.1f} h left"
