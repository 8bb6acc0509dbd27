"""Converts between torchvision's objects and the JSON config sections that all models share."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from nopad._graph import Json
from nopad._models.backbone_info import Strides


class ResizeSettings(Protocol):
    """The attributes of `Model.transform` that all models have, with torchvision's names."""

    min_size: tuple[int, ...]
    max_size: int
    fixed_size: tuple[int, ...] | None  # (width, height)
    image_mean: list[float]


def broadcast_to_channels(values: Sequence[float], channels: int) -> list[float]:
    floats = [float(value) for value in values]
    return floats * channels if len(floats) == 1 else floats


def describe_transform(transform: ResizeSettings, std: Sequence[float], channels: int) -> Json:
    """Return the "transform" section of a config, for a model that pads no images."""
    min_sizes = transform.min_size
    return {
        "min_sizes": list(min_sizes) if isinstance(min_sizes, list | tuple) else [min_sizes],
        "max_size": transform.max_size,
        "fixed_size": list(reversed(transform.fixed_size or [])),  # (height, width)
        "resize_in_training": True,
        "mean": broadcast_to_channels(transform.image_mean, channels),
        "std": broadcast_to_channels(std, channels),
        "size_divisible": 1,
    }


def build_transform(config: Json) -> GeneralizedRCNNTransform:
    section = config["transform"]
    return GeneralizedRCNNTransform(
        tuple(section["min_sizes"]),
        section["max_size"],
        section["mean"],
        section["std"],
        # "anchors_at_true_strides" means size_divisible=1 on the wrapper; the transform keeps 32.
        size_divisible=32 if config["anchors_at_true_strides"] else section["size_divisible"],
        fixed_size=tuple(reversed(section["fixed_size"])) or None,
        _skip_resize=not section["resize_in_training"],
    )


def describe_levels(generator_name: str, anchors: Sequence[Tensor], strides: Strides) -> list[Json]:
    if len(anchors) != len(strides):
        raise ValueError(
            f"{generator_name} has anchors for {len(anchors)} feature maps, "
            f"but the backbone returns {len(strides)}"
        )
    return [
        {"name": name, "stride": list(map(round, stride)), "anchors": boxes.tolist()}
        for (name, stride), boxes in zip(strides.items(), anchors, strict=True)
    ]


def get_cell_anchors(generator: AnchorGenerator) -> list[Tensor]:
    # torchvision leaves the anchors on the GPU, where each read would synchronize with the host.
    anchors = generator.cell_anchors = [boxes.cpu() for boxes in generator.cell_anchors]
    return anchors


def describe_box_coder(coder: BoxCoder) -> Json:
    return {"weights": list(coder.weights), "max_log_ratio": coder.bbox_xform_clip}


def build_box_coder(config: Json) -> BoxCoder:
    return BoxCoder(tuple(config["weights"]), config["max_log_ratio"])
