"""Lowers data movement operators. Most of them only change a view, and emit no node."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import onnx

from nopad._onnx.constants import DERIVED, STATIC, Constant, encode_origin
from nopad._onnx.loader import normalize_axis
from nopad._onnx.memory_budget import check_channel_count
from nopad._onnx.op_context import AttentionScores, OpContext, StridedSlice, Value, lowers
from nopad._onnx.views import Factor, View, compute_length, make_nchw_axes, merge_factors

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_MAX_SPATIAL_LENGTH = 1 << 24  # A Slice whose end is at least this reaches the end of any image.


@lowers("Identity")
def _lower_identity(ctx: OpContext) -> Value:
    return ctx.get_input()


@lowers("Cast")
def _lower_cast(ctx: OpContext) -> Value:
    if (dtype := ctx.get_attr("to")) not in _FLOAT_TYPES:
        raise ValueError(f"a feature map can be cast only to floating point, got to={dtype}")
    ctx.ignore("saturate", "round_mode")  # Only float8 types use these.
    return ctx.get_input()


@lowers("Dropout")
def _lower_dropout(ctx: OpContext) -> list[Value | None]:
    if ctx.get_attr("training_mode", input=2):
        raise ValueError("training_mode is not supported: call eval() before the export")
    ctx.ignore(1, "ratio", "seed")
    return [ctx.get_input(), None]  # Exporters declare the mask even though no node reads it.


@lowers("Shape")
def _lower_shape(ctx: OpContext) -> Constant:
    value = ctx.get_input()
    if ctx.is_static_export or (isinstance(value, Constant) and value.is_static):
        origins = [STATIC] * len(value.shape)
    elif isinstance(value, View):
        origins = [_get_length_origin(value, axis) for axis in range(len(value.shape))]
    else:
        origins = [DERIVED] * len(value.shape)
    axes = slice(ctx.get_attr("start"), ctx.get_attr("end"))
    return Constant(np.array(value.shape, np.int64)[axes], np.array(origins, np.int64)[axes])


def _get_length_origin(view: View, axis: int) -> int:
    factors, spatial_axes = view.axes[axis], make_nchw_axes(1, 1, view.size)[2:]
    if compute_length(factors, "pixel") == 1:
        return STATIC
    if factors in spatial_axes:
        return encode_origin(view.node, spatial_axes.index(factors))
    return DERIVED


@lowers("Reshape")
def _lower_reshape(ctx: OpContext) -> View:
    view, shape_input = ctx.get_view(), ctx.get_constant(1)
    shape = shape_input.array.tolist() if shape_input else []
    if ctx.get_attr("allowzero") and 0 in shape:
        raise ValueError(f"the output must not be empty, got shape {shape}")
    shape = [length or view.shape[axis] for axis, length in enumerate(shape)]
    inferred_length = math.prod(view.shape) // abs(math.prod(shape))
    return view.reshape([inferred_length if length == -1 else length for length in shape])


@lowers("Flatten")
def _lower_flatten(ctx: OpContext) -> View:
    view, axis = ctx.get_view(), ctx.get_attr("axis", 1)
    return view.reshape([math.prod(view.shape[:axis]), math.prod(view.shape[axis:])])


@lowers("Squeeze")
def _lower_squeeze(ctx: OpContext) -> View:
    view, axes = ctx.get_view(), ctx.get_attr("axes", input=1)
    if not axes:
        if ctx.graph.has_dynamic_shape(view):
            raise ValueError("axes is required, or the output rank would depend on the image size")
        axes = [axis for axis, length in enumerate(view.shape) if length == 1]
    axes = {normalize_axis(axis, len(view.shape)) for axis in axes}
    return view.reshape([length for axis, length in enumerate(view.shape) if axis not in axes])


@lowers("Unsqueeze")
def _lower_unsqueeze(ctx: OpContext) -> View:
    shape, axes = list(ctx.get_view().shape), ctx.get_attr("axes", input=1)
    for axis in sorted(normalize_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return ctx.get_view().reshape(shape)


@lowers("Transpose")
def _lower_transpose(ctx: OpContext) -> Value:
    value = ctx.get_input()
    rank = len(value.shape)
    perm = ctx.get_attr("perm", range(rank)[::-1])
    if isinstance(value, AttentionScores) and list(perm) == [*range(rank - 2), rank - 1, rank - 2]:
        return replace(value, has_keys_last=not value.has_keys_last)
    return ctx.get_view().transpose(perm)


@lowers("Gather")
def _lower_gather(ctx: OpContext) -> View:
    view, indices = ctx.get_view(), ctx.get_array(1)
    axis = normalize_axis(ctx.get_attr("axis", 0), len(view.shape))
    shape = (*view.shape[:axis], *indices.shape, *view.shape[axis + 1 :])
    return view.take(axis, indices.ravel()).reshape(shape)


@lowers("Split")
def _lower_split(ctx: OpContext) -> list[View]:
    view, count = ctx.get_view(), len(ctx.node.outputs)
    axis = normalize_axis(ctx.get_attr("axis", 0), len(view.shape))
    length = view.shape[axis]
    step = math.ceil(length / count)
    lengths = ctx.get_attr("split", [*[step] * (count - 1), length - step * (count - 1)], input=1)
    ctx.require_attrs(num_outputs=count)
    if len(lengths) != count or sum(lengths) != length:
        raise ValueError(f"split must have {count} lengths that sum to {length}, got {lengths}")
    bounds = pairwise(accumulate(lengths, initial=0))
    return [view.take(axis, range(length)[start:end]) for start, end in bounds]


@lowers("Slice")
def _lower_slice(ctx: OpContext) -> Value:
    value, starts, ends = ctx.get_input(), ctx.get_array(1).tolist(), ctx.get_constant(2)
    if ends is None:
        raise ValueError("input 2 is missing")
    axes = ctx.get_attr("axes", range(len(starts)), input=3)
    steps = ctx.get_attr("steps", [1] * len(starts), input=4)
    slices = zip(axes, starts, ends.array.tolist(), ends.get_origins(), steps, strict=True)
    for axis, start, end, end_origin, step in slices:
        axis = normalize_axis(axis, len(value.shape))
        source = value.source if isinstance(value, StridedSlice) else value
        if not isinstance(source, View):
            raise ValueError(f"input 0 must be a feature map, got {type(source).__name__}")
        length, factor_types = value.shape[axis], source.get_factor_types([axis])
        is_dynamic = "pixel" in factor_types and not ctx.is_static_export
        if end_origin == STATIC:
            reaches_end = end >= (_MAX_SPATIAL_LENGTH if is_dynamic else length)
        else:
            reaches_end = end_origin != DERIVED and end_origin == _get_length_origin(source, axis)
        if reaches_end and (start, step) == (0, 1):
            continue
        is_spatial = axis in (2, 3) and factor_types == {"pixel"}
        if is_spatial and reaches_end and start in (0, 1) and step == 2:
            value = _lower_strided_slice(ctx, value, StridedSlice(source, axis, start))
        elif value is source and end_origin == STATIC:
            value = source.take(axis, range(length)[start:end:step])
        else:
            raise ValueError("only channels, or every second row and column, can be sliced")
    return value


def _lower_strided_slice(ctx: OpContext, input: Value, strided: StridedSlice) -> Value:
    """Lower `x[..., i::2, j::2]` to channels of space_to_depth(x), once both axes are sliced."""
    source = strided.source
    source.check_nchw()
    if not isinstance(input, StridedSlice):
        return strided
    if input.axis == strided.axis:
        raise ValueError(f"axis {input.axis} cannot be sliced with a step of 2 twice")
    starts = {input.axis: input.start, strided.axis: strided.start}
    blocks = ctx.graph.emit("space_to_depth", source.node, block=2)
    return blocks.take(1, source.channels + (2 * starts[2] + starts[3]) * len(blocks.channels) // 4)


@lowers("SpaceToDepth")
def _lower_space_to_depth(ctx: OpContext) -> View:
    block_size = ctx.get_attr("blocksize")
    view = ctx.graph.emit("space_to_depth", ctx.materialize_nchw(), block=block_size)
    if ctx.get_choice("mode", "DCR", "CRD") == "CRD":
        return replace(view, channels=view.channels.reshape(block_size * block_size, -1).T.ravel())
    return view


@lowers("DepthToSpace")
def _lower_depth_to_space(ctx: OpContext) -> View:
    view, block_size = ctx.get_view(), ctx.get_attr("blocksize")
    view.check_nchw()
    if ctx.get_choice("mode", "DCR", "CRD") == "CRD":
        view = replace(view, channels=view.channels.reshape(-1, block_size * block_size).T.ravel())
    return ctx.graph.emit("depth_to_space", ctx.graph.materialize(view), block=block_size)


@lowers("Concat")
def _lower_concat(ctx: OpContext) -> View:
    graph, views = ctx.graph, [ctx.get_view(index) for index in range(len(ctx.node.inputs))]
    first_view, axis = views[0], normalize_axis(ctx.get_attr("axis"), len(views[0].shape))
    if any(view.with_axis(axis, ()).axes != first_view.with_axis(axis, ()).axes for view in views):
        raise ValueError("the inputs must have their pixels and channels on the same axes")
    if not all(view.has_only_channels([axis]) for view in views):
        return _concat_pixels(ctx, views, axis)
    check_channel_count(sum(len(view.channels) for view in views))
    if all(view.node == first_view.node for view in views):
        node, grids = first_view.node, [view.channel_grid for view in views]
    else:
        for index, view in enumerate(views):
            if not graph.is_channel_permutation(view):
                views[index] = view.with_node(graph.materialize(view))
        node = graph.add("cat", *(view.node for view in views), dim=1)
        offsets = np.cumsum([0, *(len(view.channels) for view in views)])
        grids = [view.channel_grid + offset for view, offset in zip(views, offsets, strict=False)]
    channel_grid = np.concatenate(grids, axis)
    output = first_view.with_axis(axis, [Factor("channel", channel_grid.shape[axis])])
    return replace(output, node=node, channels=channel_grid.ravel())


def _concat_pixels(ctx: OpContext, views: Sequence[View], axis: int) -> View:
    """Concatenate flattened feature maps, as a detection head does with its levels."""
    channels = Factor("channel", compute_length(views[0].axes[axis], "channel"))
    for view in views:
        if view.axes[axis] != merge_factors([Factor("pixel", math.prod(view.size), 1), channels]):
            raise ValueError(f"axis {axis} must be channels, or all pixels with equal channels")
    output = ctx.graph.emit("join_tokens", *map(ctx.graph.materialize, views))
    tokens = Factor("pixel", output.size[0], 1)
    return replace(output, axes=views[0].axes).with_axis(axis, [tokens, channels])
