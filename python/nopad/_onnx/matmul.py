"""Lowers MatMul and Gemm to linear layers and attention."""

from dataclasses import replace
from itertools import chain

import numpy as np

from nopad._onnx.constants import Constant
from nopad._onnx.loader import Array
from nopad._onnx.op_context import AttentionScores, OpContext, Value, lowers
from nopad._onnx.views import Factor, View, compute_length, make_channel_axis, merge_factors


def _transpose_matrices(view: View) -> View:
    rank = len(view.shape)
    return view.transpose([*range(rank - 2), rank - 1, rank - 2])


@lowers("MatMul")
def _lower_matmul(ctx: OpContext) -> Value:
    match ctx.get_inputs():
        case [View() as input, Constant()] if ctx.get_array(1).ndim == 2:
            return _emit_linear(ctx, input, ctx.get_array(1).T, None)
        case [View() as queries, View() as keys]:
            return _make_scores(queries, _transpose_matrices(keys))
        case [AttentionScores(has_softmax=True, has_keys_last=True) as scores, View() as values]:
            return _emit_attention(ctx, scores, values)
        case [View() as values, AttentionScores(has_softmax=True, has_keys_last=False) as scores]:
            return _transpose_matrices(_emit_attention(ctx, scores, _transpose_matrices(values)))
    raise ValueError("the product must be a linear layer or belong to an attention layer")


@lowers("Gemm")
def _lower_gemm(ctx: OpContext) -> View:
    ctx.require_attrs(transA=0)
    weight, bias = ctx.get_array(1) if ctx.get_attr("transB") else ctx.get_array(1).T, None
    beta = ctx.get_attr("beta", 1)
    if ctx.get_constant(2):
        bias = beta * np.broadcast_to(ctx.get_array(2), (1, len(weight)))[0]
    return _emit_linear(ctx, ctx.get_view(), ctx.get_attr("alpha", 1) * weight, bias)


def _emit_linear(ctx: OpContext, input: View, weight: Array, bias: Array | None) -> View:
    if input.axes[-1] != make_channel_axis(len(input.channels)):
        raise ValueError(f"the last axis of the input {input.shape} must be exactly the channels")
    weight_node = ctx.graph.add_weight(weight[:, :, None, None])
    bias_node = None if bias is None else ctx.graph.add_weight(bias)
    input_node = ctx.graph.materialize(input)
    output = ctx.graph.emit("conv2d", input_node, weight_node, bias_node, groups=1, is_linear=True)
    return replace(output, axes=(*input.axes[:-1], make_channel_axis(len(weight))))


def _count_groups(tokens: View) -> int:
    """Count the pixel groups that attend separately. `tokens` is [..., group size, head dim]."""
    *outer_axes, token_axis, _ = tokens.axes
    groups = [factor for factor in chain(*outer_axes) if factor.type == "pixel"]
    all_pixels = merge_factors([Factor("pixel", tokens.size[0] * tokens.size[1], 1)])
    if merge_factors([*groups, *token_axis]) != all_pixels or not tokens.has_only_channels([-1]):
        raise ValueError("attention must be over all pixels, or equal groups of consecutive pixels")
    return compute_length(groups)


def _get_head_layout(tokens: View) -> tuple[object, ...]:
    outer_factors = [(factor.type, factor.length) for factor in chain(*tokens.axes[:-2])]
    return _count_groups(tokens), outer_factors, tokens.shape[:-2], tokens.shape[-1]


def _make_scores(queries: View, keys: View) -> AttentionScores:
    if _get_head_layout(queries) != _get_head_layout(keys):
        raise ValueError(f"queries {queries.shape} and keys {keys.shape} must have the same heads")
    return AttentionScores(queries, keys)


def _emit_attention(ctx: OpContext, scores: AttentionScores, values: View) -> View:
    queries, keys, groups = scores.queries, scores.keys, _count_groups(scores.queries)
    if values.axes[:-1] != keys.axes[:-1] or _count_groups(values) != groups:
        raise ValueError(
            f"values {values.shape} must have the heads and tokens of keys {keys.shape}"
        )
    inputs = map(ctx.graph.materialize, (queries, keys, values))
    heads = len(values.channels) // values.shape[-1]
    output = ctx.graph.emit("attention", *inputs, heads=heads, groups=groups, scale=scores.scale)
    return replace(output, axes=(*queries.axes[:-1], values.axes[-1]))
