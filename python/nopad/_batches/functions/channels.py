"""`ImageBatch` implementations of the torch functions that act along the channel axis.

A batch's `values` is always [pixels, channels]: `permute` changes only its logical axis order.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nopad._batches.dispatch import MAP_HINT, TorchFunction, implements
from nopad._batches.head_output import PerAnchorView, RaggedHeadOutput, flatten_varargs
from nopad._batches.image_batch import ImageBatch
from nopad._batches.lowering import (
    EagerBuilder,
    NodeBuilder,
    NodeOutput,
    Operand,
    UnsupportedOpError,
    apply_to_values,
    lowers,
)
from nopad._batches.tensor_like import ChannelsLastBatch, FeatureBatch, RaggedDim


def to_nchw_axis(input: Operand, dim: int) -> int:
    """Convert `dim` of an NCHW or NHWC `input` to an NCHW axis, which graph nodes always use."""
    axis = dim % input.dim()
    return (0, 2, 3, 1)[axis] if isinstance(input, ChannelsLastBatch) else axis


def _validate_axis(op: str, input: Operand, dim: int) -> int:
    """Return the NCHW axis for `dim`. If `input` is ragged, `dim` must be its channel axis."""
    if isinstance(input, FeatureBatch) and dim not in (input.channel_axis, input.channel_axis - 4):
        raise ValueError(
            f"{op}: dim must be the ImageBatch's channel axis, {input.channel_axis}, got {dim}: "
            f"{MAP_HINT}"
        )
    return to_nchw_axis(input, dim)


@implements(torch.permute, Tensor.permute, accepts_permuted=True)
def _permute(
    input: FeatureBatch, *args: int | Sequence[int], dims: Sequence[int] = ()
) -> FeatureBatch:
    order = tuple(axis % 4 for axis in dims or flatten_varargs(args))
    if isinstance(input, ImageBatch) and order == (0, 2, 3, 1):
        return ChannelsLastBatch(input.values, input.sizes)
    if isinstance(input, ChannelsLastBatch) and order == (0, 3, 1, 2):
        return ImageBatch(input.values, input.sizes)
    raise ValueError(
        f"permute can only move an ImageBatch's channels last and back, got {order}: {MAP_HINT}"
    )


@lowers(F.linear, fallback=apply_to_values, accepts_permuted=True)
def _lower_linear(
    builder: NodeBuilder, input: Operand, weight: Tensor, bias: Tensor | None = None
) -> NodeOutput:
    if isinstance(input, ImageBatch):
        raise ValueError("linear operates on the last axis: permute the ImageBatch's channels last")
    on_channels = isinstance(input, FeatureBatch) or None  # The "last axis" is NCHW axis 1.
    return builder.add("linear", input, weight, bias, on_channels=on_channels)


def _add_last_axis_norm(
    op: str,
    builder: NodeBuilder,
    input: Operand,
    shape: Sequence[int],
    *weights: Tensor | None,
    eps: float | None,
) -> NodeOutput:
    if isinstance(input, FeatureBatch) and (isinstance(input, ImageBatch) or len(shape) != 1):
        raise ValueError(
            f"{op} can normalize only the channels of an ImageBatch that is permuted to channels "
            f"last, got normalized_shape={list(shape)} for {input}: {MAP_HINT}"
        )
    attributes = {"eps": eps, "on_channels": isinstance(input, FeatureBatch) or None}
    return builder.add(op, input, *weights, normalized_shape=list(shape), **attributes)


@lowers(F.layer_norm, fallback=apply_to_values, accepts_permuted=True)
def _lower_layer_norm(
    builder: NodeBuilder,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> NodeOutput:
    return _add_last_axis_norm(
        "layer_norm", builder, input, normalized_shape, weight, bias, eps=eps
    )


@lowers(F.rms_norm, torch.rms_norm, fallback=apply_to_values, accepts_permuted=True)
def _lower_rms_norm(
    builder: NodeBuilder,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> NodeOutput:
    return _add_last_axis_norm("rms_norm", builder, input, normalized_shape, weight, eps=eps)


@lowers(torch.cat, torch.concat, fallback=None, accepts_permuted=True)
def _lower_cat(builder: NodeBuilder, tensors: Sequence[Operand], dim: int = 0) -> NodeOutput:
    batches = [tensor for tensor in tensors if isinstance(tensor, FeatureBatch)]
    nchw_batches = [batch for batch in batches if isinstance(batch, ImageBatch)]
    if len(batches) not in (0, len(tensors)):
        raise ValueError(f"cat cannot concatenate an ImageBatch and a dense tensor: {MAP_HINT}")
    if len(nchw_batches) not in (0, len(batches)):
        raise ValueError("cat: one ImageBatch is permuted and another is not")
    if nchw_batches and dim in (0, -4) and isinstance(builder, EagerBuilder):
        return ImageBatch.cat(nchw_batches)
    return builder.add("cat", *tensors, dim=_validate_axis("cat", tensors[0], dim))


@implements(torch.all, Tensor.all, accepts_permuted=True)
def _all(input: FeatureBatch) -> Tensor:
    return input.values.all()


@implements(Tensor.__getitem__)
def _slice_channels(input: ImageBatch, index: tuple[slice, ...]) -> ImageBatch:
    return input.with_values(input.values[:, index[1]])


@lowers(F.normalize, fallback=None, accepts_permuted=True)
def _lower_normalize(
    builder: NodeBuilder,
    input: Operand,
    p: float = 2,
    dim: int = 1,
    eps: float = 1e-12,
    out: None = None,
) -> NodeOutput:
    if not isinstance(dim, int) or out is not None:
        raise ValueError(f"normalize: dim must be an int and out must be None: {MAP_HINT}")
    norm = builder.add("norm", input, dim=[_validate_axis("normalize", input, dim)], p=p)
    return builder.add("div", input, builder.add("clamp", norm, min=eps))


def _reshape_head_output(
    method_name: str, input: FeatureBatch, *args: int | Sequence[int]
) -> RaggedHeadOutput | PerAnchorView:
    """Reshape NHWC to [N, -1, K] or NCHW to [N, anchors, K, H, W], as a one-stage head does."""
    shape, batch = flatten_varargs(args), ImageBatch(input.values, input.sizes)
    channel_count = input.values.shape[1]
    fixed_dims = [dim for dim in shape if not isinstance(dim, RaggedDim)]
    values_per_anchor = fixed_dims[2] if len(fixed_dims) == 3 else 0
    if (
        values_per_anchor > 0
        and channel_count % values_per_anchor == 0
        and fixed_dims[0] == len(batch)
    ):
        if isinstance(input, ChannelsLastBatch) and shape[1:-1] == (-1,):
            return RaggedHeadOutput((batch,), values_per_anchor)
        spatial_lengths = [getattr(dim, "lengths", None) for dim in shape[3:]]
        if (
            isinstance(input, ImageBatch)
            and fixed_dims[1] in (-1, channel_count // values_per_anchor)
            and spatial_lengths == [dim.lengths for dim in input.shape[2:]]
        ):
            return PerAnchorView(batch, values_per_anchor)
    raise AttributeError(f"ImageBatch does not support {method_name}: {MAP_HINT}")


@lowers(torch.narrow, Tensor.narrow, fallback=None, accepts_permuted=True)
def _lower_narrow(
    builder: NodeBuilder, input: Operand, dim: int, start: int, length: int
) -> NodeOutput:
    axis, size = _validate_axis("narrow", input, dim), input.shape[dim]
    if start < -size:
        raise IndexError(f"narrow: start must be at least {-size}, got {start}")
    if start < 0:
        start += size
    return builder.add("narrow", input, dim=axis, start=start, length=length)


def _lower_chunk_or_split(
    function: TorchFunction,
    builder: NodeBuilder,
    input: Operand,
    sections: int | Sequence[int] = 0,
    dim: int = 0,
    **kwargs: int | Sequence[int],  # `sections` as a keyword: chunks=, split_size=, and so on.
) -> tuple[NodeOutput, ...]:
    _validate_axis(function.__name__, input, dim)
    meta_tensor = torch.empty(input.shape[dim], device="meta")  # Gives each chunk's range.
    return tuple(
        _lower_narrow(builder, input, dim, chunk.storage_offset(), len(chunk))
        for chunk in function(meta_tensor, *kwargs.values() or [sections])
    )


@lowers(F.softmax, torch.softmax, Tensor.softmax, fallback=None, accepts_permuted=True)
def _lower_softmax(
    builder: NodeBuilder,
    input: Operand,
    dim: int | None = None,
    _stacklevel: int = 0,  # torch.softmax passes its dtype in this position.
    dtype: None = None,
) -> NodeOutput:
    if dim is None or dtype is not None or not isinstance(_stacklevel, int):
        raise UnsupportedOpError("softmax requires a dim, and does not support a dtype")
    return builder.add("softmax", input, dim=_validate_axis("softmax", input, dim))


for _method in (Tensor.view, Tensor.reshape):
    implements(_method, accepts_permuted=True)(partial(_reshape_head_output, _method.__name__))
for _function in (torch.chunk, torch.split, Tensor.chunk, Tensor.split):
    lowers(_function, fallback=None, accepts_permuted=True)(
        partial(_lower_chunk_or_split, _function)
    )
