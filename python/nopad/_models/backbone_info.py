"""Traces and dry-runs a model's submodules, and measures the exact strides of its backbone."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import isclose, log2
from typing import Any, Self

import torch
from torch import Tensor, nn

from nopad._batches.image_batch import ImageBatch
from nopad._batches.tensor_like import ImageSizes
from nopad._models.override_checks import make_module_error
from nopad._models.torchvision_types import TorchvisionModel
from nopad._tracing.state import compute_fingerprint, preserve_state
from nopad._tracing.trace import ModuleArgument, TraceResult, describe_error, trace_module

Strides = dict[str, tuple[float, float]]  # (y, x), by the name of the feature map
Features = Mapping[str, ImageBatch]

_TRACE_IMAGE_SIZES = (1024, 2048)
_DRY_RUN_IMAGE_SIZES = (256, 512)
# A multiple of every likely stride that is not a power of two, such as 14, 56, 3.5 or 48.
_STRIDE_MULTIPLE = 64 * 3 * 5 * 7


@dataclass
class Subgraph:
    """A submodule that becomes one graph, with its example input and its trace in eval mode."""

    module: nn.Module
    example: ModuleArgument
    trace: TraceResult

    @classmethod
    def from_module(cls, name: str, module: nn.Module, example: ModuleArgument) -> Self:
        return cls(module, example, trace_module(name, module, example, training=False))

    def warn_if_untraceable(self) -> None:
        if error := self.trace.error_message:
            warnings.warn(f"this model trains, but nopad.save will reject {error}", stacklevel=4)


def to_feature_dict(features: ImageBatch | Features) -> Features:
    return {"0": features} if isinstance(features, ImageBatch) else features


def dry_run(name: str, module: nn.Module, argument: object) -> Any:
    """Call `module` in eval mode without tracing, and restore its buffers and the RNG state."""
    with preserve_state(module), torch.no_grad(), torch.random.fork_rng([]):
        try:
            return module.eval()(argument)
        except Exception as error:
            raise ValueError(f"nopad cannot run {describe_error(name, module, error)}") from error


def make_random_like(example: ModuleArgument, device: torch.device, sizes: Any = None) -> Any:
    """Return random values shaped like `example`. `sizes` overrides an `ImageBatch`'s sizes."""
    if isinstance(example, Sequence):
        return [make_random_like(item, device) for item in example]
    if isinstance(example, Tensor):
        values = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
        return values.to(device, example.dtype)
    sizes = sizes or example.sizes
    pixels = example.values.new_empty(sum(h * w for h, w in sizes), example.shape[1])
    return ImageBatch(make_random_like(pixels, device), sizes)


class BackboneInfo:
    """A backbone's input channel count and feature strides, valid until the backbone changes."""

    def __init__(self) -> None:
        self.in_channels = 0
        self.strides: Strides = {}
        self._saved_strides: Strides = {}
        self._fingerprint: object = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_fingerprint": None}

    def restore_strides(self, strides: Strides) -> None:
        """Keep a model file's `strides`, even if rounded, so that the anchors do not move."""
        self.strides, self._saved_strides = dict(strides), strides

    def matches(self, images: ImageBatch, features: Features) -> bool:
        """Return whether the strides predict each feature map's size to within one cell."""
        return list(features) == list(self.strides) and all(
            abs(feature_size - image_size / stride) < 1
            for level, strides in zip(features.values(), self.strides.values(), strict=True)
            for sizes in zip(level.sizes, images.sizes, strict=True)
            for feature_size, image_size, stride in zip(*sizes, strides, strict=True)
        )

    def is_outdated(self, backbone: nn.Module) -> bool:
        return self._fingerprint != compute_fingerprint(backbone, include_training_flag=False)

    def update(self, model: TorchvisionModel) -> tuple[Subgraph, list[ImageBatch]]:
        """Measure the strides. Return the backbone's trace and its example output feature maps."""
        channels = max(len(model.transform.image_mean), len(model.transform.image_std))
        convs = (module for module in model.backbone.modules() if isinstance(module, nn.Conv2d))
        conv_channels = next((conv.in_channels for conv in convs), channels)
        try:
            return self._measure(model, channels)
        except ValueError:
            if channels != 1 or conv_channels == 1:
                raise
            return self._measure(model, conv_channels)  # torchvision broadcasts a single mean.

    def _measure(self, model: TorchvisionModel, channels: int) -> tuple[Subgraph, list[ImageBatch]]:
        backbone, weight = model.backbone, next(model.parameters())

        def trace_backbone(sizes: ImageSizes) -> Subgraph:
            values = weight.new_empty(sum(h * w for h, w in sizes), channels, device="meta")
            return Subgraph.from_module("backbone", backbone, ImageBatch(values, sizes))

        def run_eagerly(sizes: ImageSizes) -> Features:
            images = make_random_like(subgraph.example, weight.device, sizes)
            return _check_features(backbone, dry_run("backbone", backbone, images))

        subgraph = trace_backbone([(size, size) for size in _TRACE_IMAGE_SIZES])
        is_traced = subgraph.trace.output is not None
        small, large = _TRACE_IMAGE_SIZES if is_traced else _DRY_RUN_IMAGE_SIZES
        if is_traced:
            features = _check_features(backbone, subgraph.trace.output)
        else:
            features = run_eagerly([(small, small), (large, large)])
        strides = _compute_strides(backbone, features, large - small)
        if not all(log2(value).is_integer() for stride in strides.values() for value in stride):
            sizes = [(small, small + _STRIDE_MULTIPLE), (small + _STRIDE_MULTIPLE, small)]
            large_features = (
                to_feature_dict(trace_backbone(sizes).trace.output)
                if is_traced
                else run_eagerly(sizes)
            )
            strides = _compute_strides(backbone, large_features, _STRIDE_MULTIPLE)
        for name in strides.keys() & self._saved_strides.keys():
            if all(map(partial(isclose, rel_tol=0.15), strides[name], self._saved_strides[name])):
                strides[name] = self._saved_strides[name]
        self.in_channels, self.strides = channels, strides
        self._fingerprint = compute_fingerprint(backbone, include_training_flag=False)
        return subgraph, list(features.values())


def _check_features(backbone: nn.Module, output: ImageBatch | Features) -> Features:
    features = to_feature_dict(output)
    if isinstance(features, Mapping) and all(isinstance(x, ImageBatch) for x in features.values()):
        return features
    raise make_module_error(
        "backbone", backbone, "the output must be a feature map or a dict of them"
    )


def _compute_strides(backbone: nn.Module, features: Features, image_delta: int) -> Strides:
    """Return each level's stride, from two images whose sizes differ by `image_delta` pixels.

    Dividing the size differences, rather than the sizes, cancels the effect of padding.
    """

    def compute_stride(feature_delta: int) -> float:
        stride = image_delta / feature_delta
        is_integer = abs(image_delta / max(round(stride), 1) - feature_delta) < 1
        return round(stride) if is_integer else stride

    strides = {}
    for name, level in features.items():
        delta_y, delta_x = (abs(b - a) for a, b in zip(*level.sizes, strict=True))
        if min(delta_y, delta_x) == 0:
            raise make_module_error(
                "backbone", backbone, f"output {name!r} does not grow with the image"
            )
        strides[name] = (compute_stride(delta_y), compute_stride(delta_x))
    return strides
