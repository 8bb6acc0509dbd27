"""Reductions over each pixel's channels, or over each image's pixels into a dense tensor."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nopad._batches.dispatch import MAP_HINT, TorchFunction
from nopad._batches.functions.channels import to_nchw_axis
from nopad._batches.image_batch import ImageBatch, get_nchw_views
from nopad._batches.lowering import NodeBuilder, NodeOutput, Operand, UnsupportedOpError, lowers
from nopad._batches.tensor_like import FeatureBatch

Dims = int | Sequence[int] | None


def _lower_reduction(
    op: str,
    builder: NodeBuilder,
    input: Operand,
    dim: Dims = None,
    keepdim: bool = False,
    **attributes: object,
) -> NodeOutput:
    requested_dims = [dim] if isinstance(dim, int) else dim
    dims = {axis % input.dim() for axis in requested_dims or range(input.dim())}
    nchw_axes = sorted(to_nchw_axis(input, axis) for axis in dims)
    is_per_pixel = keepdim and nchw_axes == [1]
    if isinstance(input, FeatureBatch) and not (is_per_pixel or nchw_axes in ([2, 3], [1, 2, 3])):
        raise ValueError(
            f"{op}: dim must cover an ImageBatch's height and width, or its channels with "
            f"keepdim=True, got dim={dim} and keepdim={keepdim}: {MAP_HINT}"
        )
    for name, value in attributes.items():
        if value is not None and name not in ("p", "correction"):
            raise UnsupportedOpError(f"{op}: a graph does not support the argument {name}")
    if not input.is_floating_point() or not input.shape[0]:
        raise UnsupportedOpError(f"{op}: a graph requires a non-empty floating-point input")
    output = builder.add(op, input, dim=nchw_axes, **attributes)
    if is_per_pixel or (keepdim and getattr(input, "channel_axis", 1) == 1):
        return output
    shape = [1 if axis in dims else size for axis, size in enumerate(input.shape)]
    if not keepdim:
        shape = [size for axis, size in enumerate(shape) if axis not in dims]
    return builder.reshape(output, shape)


def _lower_var_or_std(
    op: str,
    builder: NodeBuilder,
    input: Operand,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> NodeOutput:
    correction = int(unbiased) if correction is None else correction
    return _lower_reduction(op, builder, input, dim, keepdim, correction=correction)


def _lower_norm(
    builder: NodeBuilder,
    input: Operand,
    p: float | str | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    **attributes: object,
) -> NodeOutput:
    order = 2 if p in ("fro", None) else p
    # JSON cannot store p=inf or p="nuc". `_lower_reduction` rejects the unknown name "p=inf".
    name = "p" if isinstance(order, int | float) and math.isfinite(order) else f"p={order}"
    return _lower_reduction("norm", builder, input, dim, keepdim, **{name: order}, **attributes)


def _reduce_with_torch(
    function: TorchFunction, input: FeatureBatch, *args: object, **kwargs: object
) -> Operand:
    """Apply `function` to each image as contiguous NCHW, where torch's sums are more accurate."""
    batch, channel_axis = ImageBatch(input.values, input.sizes), input.channel_axis

    def reduce(nchw: Tensor) -> Tensor:
        output: Tensor = function(nchw.contiguous().movedim(1, channel_axis), *args, **kwargs)
        return output

    # A dummy 2x2 image shows whether the reduction keeps the spatial dimensions.
    example_output = reduce(batch.values.new_ones(1, batch.values.shape[1], 2, 2))
    if example_output.dim() == 4 and example_output.movedim(channel_axis, 1).shape[2] == 2:
        return input.with_values(reduce(batch.values[:, :, None, None]).flatten(1))
    return torch.cat([reduce(image) for image in get_nchw_views(batch)] or [example_output[:0]])


_REDUCTIONS: dict[str, TorchFunction] = {
    **{name: partial(_lower_reduction, name) for name in ("amax", "amin", "mean", "sum")},
    **{name: partial(_lower_var_or_std, name) for name in ("std", "var")},
    "norm": _lower_norm,
}
for _name, _lowering in _REDUCTIONS.items():
    _functions = (getattr(torch, _name), getattr(Tensor, _name))
    lowers(*_functions, fallback=_reduce_with_torch, accepts_permuted=True)(_lowering)
