"""Spatial layers: convolution, pooling, padding and interpolation."""

import math
import operator
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nopad._batches.dispatch import TorchFunction, dispatch
from nopad._batches.image_batch import ImageBatch, get_nchw_views
from nopad._batches.lowering import (
    NodeBuilder,
    NodeOutput,
    Operand,
    SpatialDim,
    UnsupportedOpError,
    lowers,
)
from nopad._batches.tensor_like import RaggedDim

T = TypeVar("T")
IntOrPair = int | Sequence[int]

_RESIZE_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic")


def to_pair(value: Sequence[T] | T) -> tuple[T, T]:
    """Return (height, width) from a scalar or from a sequence of one or two items."""
    items = list(value) if isinstance(value, Sequence) else [value]
    if len(items) not in (1, 2):
        raise ValueError(f"expected one number, or a height and a width, got {value}")
    return items[0], items[-1]


def _to_int_pairs(**attributes: IntOrPair) -> dict[str, list[int]]:
    return {name: list(map(operator.index, to_pair(value))) for name, value in attributes.items()}


@lowers(F.conv2d)
def _lower_conv2d(
    builder: NodeBuilder,
    input: NodeOutput,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> NodeOutput:
    if padding == "valid":
        padding = 0
    elif padding == "same" and to_pair(stride) == (1, 1):
        axes = zip(to_pair(dilation), weight.shape[2:], strict=True)
        pad_y, pad_x = (axis_dilation * (kernel_size - 1) for axis_dilation, kernel_size in axes)
        padding = (pad_y // 2, pad_x // 2)
        if pad_y % 2 or pad_x % 2:
            input = builder.add("pad", input, pad=[0, pad_x % 2, 0, pad_y % 2])
    elif isinstance(padding, str):
        raise UnsupportedOpError(f"conv2d: padding={padding!r} is invalid with stride={stride}")
    geometry = _to_int_pairs(stride=stride, padding=padding, dilation=dilation)
    return builder.add("conv2d", input, weight, bias, **geometry, groups=groups)


@lowers(F.conv_transpose2d)
def _lower_conv_transpose2d(
    builder: NodeBuilder,
    input: Operand,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    output_padding: IntOrPair = 0,
    groups: int = 1,
    dilation: IntOrPair = 1,
) -> NodeOutput:
    geometry = _to_int_pairs(
        stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    return builder.add("conv_transpose2d", input, weight, bias, groups=groups, **geometry)


@lowers(F.max_pool2d, torch.max_pool2d)
def _lower_max_pool2d(
    builder: NodeBuilder,
    input: Operand,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # If true, torch dispatches max_pool2d_with_indices instead.
) -> NodeOutput:
    geometry = _to_int_pairs(
        dilation=dilation, kernel_size=kernel_size, stride=stride or kernel_size, padding=padding
    )
    return builder.add("max_pool2d", input, **geometry, ceil_mode=bool(ceil_mode))


@lowers(F.avg_pool2d)
def _lower_avg_pool2d(
    builder: NodeBuilder,
    input: Operand,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> NodeOutput:
    return builder.add(
        "avg_pool2d",
        input,
        **_to_int_pairs(kernel_size=kernel_size, stride=stride or kernel_size, padding=padding),
        ceil_mode=bool(ceil_mode),
        count_include_pad=bool(count_include_pad),
        divisor_override=divisor_override,
    )


def _pool_per_image(function: TorchFunction, input: ImageBatch, output_size: IntOrPair) -> Tensor:
    return torch.cat([function(image.contiguous(), output_size) for image in get_nchw_views(input)])


@lowers(F.adaptive_avg_pool2d, fallback=_pool_per_image)
def _lower_adaptive_avg_pool2d(
    builder: NodeBuilder, input: Operand, output_size: IntOrPair
) -> NodeOutput:
    axes = zip(to_pair(output_size), input.shape[2:], strict=True)
    size = [input_dim if requested is None else requested for requested, input_dim in axes]
    if any(isinstance(dim, RaggedDim) for dim in size):
        raise UnsupportedOpError("adaptive_avg_pool2d: a graph requires a fixed output_size")
    if size == [1, 1]:
        return builder.add("mean", input, dim=[2, 3])
    return builder.add("adaptive_avg_pool2d", input, **_to_int_pairs(output_size=size))


@lowers(F.pad)
def _lower_pad(
    builder: NodeBuilder,
    input: Operand,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
) -> NodeOutput:
    if input.dim() != 4 or any(pad[4:]) or len(pad) % 2:
        raise UnsupportedOpError(f"pad: a graph pads only the height and width, got pad={pad}")
    value = None if value is None else float(value)
    if (mode != "constant" and (value or len(pad) != 4)) or not (value or 0) < math.inf:
        raise UnsupportedOpError(f"pad: a graph does not support {pad=}, {mode=} and {value=}")
    # JSON has no infinity, so the attribute `is_lowest` encodes value=-inf.
    fill = {"is_lowest": True} if value == -math.inf else {"value": value}
    padding = [*map(operator.index, pad), 0, 0, 0, 0][:4]
    return builder.add("pad", input, pad=padding, mode=mode, **fill)


def pad_same(
    input: Tensor,
    kernel_size: IntOrPair,
    stride: IntOrPair,
    dilation: IntOrPair,
    is_lowest: bool = False,
) -> Tensor:
    """Apply TensorFlow's "same" padding, with -inf if `is_lowest` and otherwise with zeros."""
    geometry = (to_pair(kernel_size), to_pair(stride), to_pair(dilation))
    if isinstance(input, ImageBatch):
        return dispatch(pad_same, input, *geometry, is_lowest)
    pad: list[int] = []
    for size, kernel, step, axis_dilation in zip(input.shape[2:], *geometry, strict=True):
        pad_size = max((size - 1) // step * step + (kernel - 1) * axis_dilation + 1 - size, 0)
        pad = [pad_size // 2, pad_size - pad_size // 2, *pad]  # F.pad lists the last axis first.
    return F.pad(input, pad, value=-torch.inf if is_lowest else 0.0)


@lowers(pad_same)
def _lower_pad_same(
    builder: NodeBuilder,
    input: Operand,
    kernel_size: IntOrPair,
    stride: IntOrPair,
    dilation: IntOrPair,
    is_lowest: bool,
) -> NodeOutput:
    geometry = _to_int_pairs(kernel_size=kernel_size, stride=stride, dilation=dilation)
    return builder.add("pad_same", input, is_lowest=is_lowest, **geometry)


@lowers(F.interpolate)
def _lower_interpolate(
    builder: NodeBuilder,
    input: Operand,
    size: SpatialDim | Sequence[SpatialDim] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> NodeOutput:
    if antialias:
        raise UnsupportedOpError("interpolate: a graph does not support antialias=True")
    if mode not in _RESIZE_MODES:
        raise UnsupportedOpError(f"interpolate: a graph supports {_RESIZE_MODES}, got {mode=}")
    # torch rejects the next two cases too, so an eager call falls back and raises torch's error.
    if (size is None) == (scale_factor is None):
        raise UnsupportedOpError("interpolate: expected exactly one of size and scale_factor")
    if "nearest" in mode and align_corners is not None:
        raise UnsupportedOpError(f"interpolate: align_corners must be None with {mode=}")
    attributes: dict[str, object] = {"mode": mode, "align_corners": align_corners}
    if size is None:
        attributes["recompute_scale_factor"] = bool(recompute_scale_factor) or None
        return builder.add("interpolate", input, scale_factor=to_pair(scale_factor), **attributes)
    dims: tuple[SpatialDim, SpatialDim] = to_pair(size)
    height, width = dims
    if isinstance(height, RaggedDim) or isinstance(width, RaggedDim):
        size_reference = builder.get_size_reference(height, width)
        return builder.add("interpolate", input, size_reference, **attributes)
    return builder.add("interpolate", input, **_to_int_pairs(size=[height, width]), **attributes)
