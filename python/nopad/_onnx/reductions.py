"""Lowers normalization, reductions and softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx

from nopad._onnx.loader import normalize_axis
from nopad._onnx.op_context import AttentionScores, OpContext, Value, lowers
from nopad._onnx.views import Factor, View, merge_factors

_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "amax", "ReduceMin": "amin"}
_REDUCTIONS |= {"ReduceL2": "norm", "GlobalAveragePool": "mean", "GlobalMaxPool": "amax"}
_MAX_UNROLLED_SUM = 64  # The longest axis whose ReduceSum is unrolled into additions.


def _check_channel_axes(view: View, axes: Sequence[int]) -> None:
    other_axes = set(range(len(view.shape))).difference(axes)
    if not view.has_only_channels(axes) or "channel" in view.get_factor_types(other_axes):
        raise ValueError(
            f"axes {list(axes)} of the input {view.shape} must be exactly the channels"
        )


@lowers("BatchNormalization")
def _lower_batch_norm(ctx: OpContext) -> View:
    if ctx.get_attr("training_mode"):
        raise ValueError("training_mode is not supported: call eval() before the export")
    ctx.ignore("momentum")
    _check_channel_axes(view := ctx.get_view(), [1])
    inputs = (ctx.graph.materialize(view), *map(ctx.add_weight, range(1, 5)))
    return view.with_node(ctx.graph.add("batch_norm", *inputs, eps=ctx.get_attr("epsilon", 1e-5)))


@lowers("InstanceNormalization")
def _lower_instance_norm(ctx: OpContext) -> View:
    """Emit a group norm, which torch exports as this operator with the groups on axis 1."""
    view, scale, bias = ctx.get_view(), ctx.get_array(1), ctx.get_array(2)
    batch_axis = merge_factors([Factor("batch", view.batch_size)])
    if view.axes[0] != batch_axis or not view.has_only_channels([1]):
        raise ValueError(f"axes 0 and 1 of the input {view.shape} must be the batch and channels")
    groups, eps = view.shape[1], ctx.get_attr("epsilon", 1e-5)
    if not scale.shape == bias.shape == (groups,):
        raise ValueError(f"scale {scale.shape} and bias {bias.shape} must have shape ({groups},)")
    affine = [
        ctx.graph.add_weight(np.repeat(x, len(view.channels) // groups)) for x in (scale, bias)
    ]
    input = ctx.graph.materialize(view)
    return view.with_node(ctx.graph.add("group_norm", input, *affine, num_groups=groups, eps=eps))


@lowers("LayerNormalization")
def _lower_layer_norm(ctx: OpContext) -> View:
    view, rank = ctx.get_view(), len(ctx.get_view().shape)
    ctx.require_attrs(stash_type=onnx.TensorProto.FLOAT)
    _check_channel_axes(view, range(normalize_axis(ctx.get_attr("axis", -1), rank), rank))
    if not ctx.graph.nodes[view.node].is_ragged:
        raise ValueError("the input must be a feature map whose size depends on the image")
    inputs = (ctx.graph.materialize(view), ctx.add_weight(1), ctx.add_weight(2))
    attributes = {"normalized_shape": [len(view.channels)], "eps": ctx.get_attr("epsilon", 1e-5)}
    return view.with_node(ctx.graph.add("layer_norm", *inputs, **attributes))


@lowers(*_REDUCTIONS)
def _lower_reduction(ctx: OpContext) -> View:
    view, rank, op = ctx.get_view(), len(ctx.get_view().shape), ctx.node.op
    requested_axes = range(2, rank) if op.startswith("Global") else ctx.get_attr("axes", input=1)
    default_axes = () if ctx.get_attr("noop_with_empty_axes") else range(rank)
    axes = {normalize_axis(axis, rank) for axis in requested_axes or default_axes}
    types = view.get_factor_types(axes)  # Which of "batch", "pixel" and "channel" are reduced.
    if not types:  # All reduced axes have length 1.
        node = ctx.graph.materialize(view)
        node = ctx.activations.add("abs", node) if op == "ReduceL2" else node
    elif "batch" not in types and not types & view.get_factor_types(set(range(rank)) - axes):
        dims = [dim for dim, type in ((1, "channel"), (2, "pixel"), (3, "pixel")) if type in types]
        node = ctx.graph.add(_REDUCTIONS[op], ctx.graph.materialize(view), dim=dims)
    elif op == "ReduceSum" and len(axes) == 1 and view.shape[min(axes)] <= _MAX_UNROLLED_SUM:
        (axis,) = axes
        terms = (ctx.graph.materialize(view.take(axis, [i])) for i in range(view.shape[axis]))
        node = reduce(partial(ctx.graph.add, "add"), terms)
    else:
        raise ValueError(f"axes {sorted(axes)} must span all pixels or all channels of an image")
    if ctx.get_attr("keepdims", 1):
        output_axes = [() if index in axes else axis for index, axis in enumerate(view.axes)]
    else:
        output_axes = [axis for index, axis in enumerate(view.axes) if index not in axes]
    return replace(ctx.graph.make_view(node), axes=tuple(output_axes))


@lowers("Softmax")
def _lower_softmax(ctx: OpContext) -> Value:
    value = ctx.get_input()
    rank = len(value.shape)
    axis = normalize_axis(ctx.get_attr("axis", -1 if ctx.opset >= 13 else 1), rank)
    axes = [axis] if ctx.opset >= 13 else list(range(axis, rank))
    is_matrix_axis = axes in ([rank - 1], [rank - 2])
    if isinstance(value, AttentionScores) and not value.has_softmax and is_matrix_axis:
        has_keys_last = axis == rank - 1  # The softmax axis identifies which operand is the keys.
        if has_keys_last != value.has_keys_last:
            value = replace(value, queries=value.keys, keys=value.queries)
        return replace(value, has_keys_last=has_keys_last, has_softmax=True)
    if not (view := ctx.get_view()).has_only_channels(axes):
        raise ValueError(f"axes {axes} must be channels, or the keys of an attention layer")
    perm = [index for index in range(rank) if index not in axes] + axes
    transposed = view.transpose(perm)
    groups = len(view.channels) // math.prod(view.shape[index] for index in axes)
    if groups == 1:
        node = ctx.graph.add("softmax", ctx.graph.materialize(transposed), dim=1)
    else:
        node = ctx.graph.add("channel_softmax", ctx.graph.materialize(transposed), groups=groups)
    return transposed.with_node(node).transpose(np.argsort(perm).tolist())
