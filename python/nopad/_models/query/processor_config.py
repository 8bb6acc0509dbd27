"""Reads a transformers image processor into the attribute names of torchvision's transform."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

from nopad import _C
from nopad._graph import Json
from nopad._models.shared_config import broadcast_to_channels, describe_transform

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

Number = TypeVar("Number", int, float)

_PIL_BILINEAR = 2
_DEFAULT_MAX_ASPECT_RATIO = 1333 / 800


@dataclass
class ProcessorSettings:
    min_size: tuple[int, ...]
    max_size: int
    fixed_size: tuple[int, ...] | None  # (width, height)
    image_mean: list[float]
    image_std: list[float]
    antialias: bool
    rounds_short_side: bool  # Round the resized short side to nearest, instead of down.
    size_multiple: int

    def to_config(self) -> Json:
        """Return the "transform" section of the config."""
        return describe_transform(self, self.image_std, len(self.image_mean)) | {
            "antialias": self.antialias,
            "rounds_short_side": self.rounds_short_side,
            "size_multiple": self.size_multiple,
        }

    @classmethod
    def from_config(cls, config: Json) -> Self:
        min_sizes = tuple(config["min_sizes"])
        fixed_size = tuple(config["fixed_size"][::-1]) or None
        keys = ("mean", "std", "antialias", "rounds_short_side", "size_multiple")
        return cls(min_sizes, config["max_size"], fixed_size, *(config[key] for key in keys))


def read_processor(
    processor: "BaseImageProcessor",
    channels: int,
    size_multiple: int,
    min_size: int | Sequence[int] | None,
    max_size: int | None,
) -> ProcessorSettings:
    name = type(processor).__name__
    if not all(hasattr(processor, key) for key in ("size", "do_normalize", "do_rescale")):
        raise TypeError(f"processor must be an image processor of transformers, got {name}")
    resample = processor.resample
    if resample not in (_PIL_BILINEAR, None) and getattr(resample, "value", 0) != "bilinear":
        raise ValueError(f"{name}: resample must be bilinear, got {resample}")
    if not processor.do_resize and min_size is None:
        raise ValueError(f"{name}: do_resize=False is not supported: pass min_size")
    if getattr(processor, "do_center_crop", None):
        raise ValueError(f"{name}: do_center_crop is not supported")
    if processor.do_pad and processor.pad_size:
        warnings.warn(f"{name}: pad_size is not used, since nopad pads nothing", stacklevel=4)
    short_side, long_side, fixed_size = _read_size(name, processor.size)
    if min_size is not None:
        long_side = _C.compute_default_max_size(max(_to_tuple(min_size)), long_side)
    # Without do_rescale, the processor's input is in [0, 1], as nopad's is.
    input_scale = 255 * processor.rescale_factor if processor.do_rescale else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return ProcessorSettings(
        _to_tuple(short_side if min_size is None else min_size),
        long_side if max_size is None else max_size,
        fixed_size if min_size is None and max_size is None else None,
        broadcast_to_channels([value / input_scale for value in _to_tuple(mean)], channels),
        broadcast_to_channels([value / input_scale for value in _to_tuple(std)], channels),
        antialias=not name.startswith("RfDetr"),
        rounds_short_side=not processor.size.get("max_height"),
        size_multiple=size_multiple,
    )


def _read_size(name: str, size: Mapping[str, int]) -> tuple[int, int, tuple[int, int] | None]:
    """Return the `min_size`, `max_size` and `fixed_size` for a processor's `size`."""
    if size.get("shortest_edge") and size.get("longest_edge"):
        return size["shortest_edge"], size["longest_edge"], None
    if size.get("max_height") and size.get("max_height") == size.get("max_width"):
        return size["max_height"], size["max_height"], None
    if size.get("height") and size.get("width"):
        fixed_size = (size["width"], size["height"])
        return min(fixed_size), round(_DEFAULT_MAX_ASPECT_RATIO * min(fixed_size)), fixed_size
    raise ValueError(
        f"{name}: size must have height and width, shortest_edge and longest_edge, or an equal "
        f"max_height and max_width, got {dict(size)}"
    )


def _to_tuple(value: Number | Sequence[Number]) -> tuple[Number, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)
