"""Lowers elementwise operators."""

from dataclasses import replace
from functools import partial, reduce
from itertools import chain

import numpy as np

from nopad._onnx.constants import Constant
from nopad._onnx.graph import MAX_JSON_NUMBER
from nopad._onnx.op_context import AttentionScores, OpContext, Value, lowers
from nopad._onnx.views import Axis, View, compute_length

_UNARY_OPS = "Abs Erf Exp Floor HardSwish Log Mish Neg Relu Sigmoid Softplus Sqrt Tanh"
ARITHMETIC_OPS = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div"}
ARITHMETIC_OPS |= {"Pow": "pow", "Max": "maximum", "Min": "minimum"}
_FLOAT_MAX = float(np.finfo(np.float32).max)


def _emit_unary(ctx: OpContext, op: str, **attributes: float | str) -> View:
    view = ctx.get_view()
    return view.with_node(ctx.activations.add(op, ctx.graph.materialize(view), **attributes))


@lowers(*_UNARY_OPS.split())
def _lower_unary(ctx: OpContext) -> View:
    return _emit_unary(ctx, ctx.node.op.lower())


@lowers("Reciprocal")
def _lower_reciprocal(ctx: OpContext) -> View:
    view = ctx.get_view()
    return view.with_node(ctx.activations.add("pow", ctx.graph.materialize(view), -1.0))


@lowers("LeakyRelu")
def _lower_leaky_relu(ctx: OpContext) -> View:
    return _emit_unary(ctx, "leaky_relu", negative_slope=ctx.get_attr("alpha", 0.01))


@lowers("Elu", "Celu")
def _lower_elu(ctx: OpContext) -> View:
    return _emit_unary(ctx, ctx.node.op.lower(), alpha=ctx.get_attr("alpha", 1.0))


@lowers("Gelu")
def _lower_gelu(ctx: OpContext) -> View:
    return _emit_unary(ctx, "gelu", approximate=ctx.get_choice("approximate", "none", "tanh"))


@lowers("HardSigmoid")
def _lower_hard_sigmoid(ctx: OpContext) -> View:
    view = ctx.get_view()
    node = ctx.activations.add("mul", ctx.graph.materialize(view), ctx.get_attr("alpha", 0.2))
    node = ctx.activations.add("add", node, ctx.get_attr("beta", 0.5))
    return view.with_node(ctx.activations.add("clamp", node, min=0, max=1))


@lowers("Clip")
def _lower_clip(ctx: OpContext) -> Value:
    limits = {
        key: ctx.get_array(index).item()
        for index, key, default in ((1, "min", -_FLOAT_MAX), (2, "max", _FLOAT_MAX))
        if ctx.get_constant(index)
        and ctx.get_array(index).item() not in (default, default * np.inf)
    }
    if limits and all(abs(limit) <= MAX_JSON_NUMBER for limit in limits.values()):
        return _emit_unary(ctx, "clamp", **limits)
    output: Value = ctx.get_view()
    for key, limit in limits.items():  # A limit that is too large for JSON becomes a weight.
        op = "maximum" if key == "min" else "minimum"
        output = _emit_binary(ctx, op, output, Constant(np.array(limit)))
    return output


@lowers("PRelu")
def _lower_prelu(ctx: OpContext) -> Value:
    negative = _emit_binary(ctx, "mul", _emit_unary(ctx, "clamp", max=0), ctx.get_input(1))
    return _emit_binary(ctx, "add", _emit_unary(ctx, "relu"), negative)


@lowers(*ARITHMETIC_OPS)
def _lower_arithmetic(ctx: OpContext) -> Value:
    return reduce(partial(_emit_binary, ctx, ARITHMETIC_OPS[ctx.node.op]), ctx.get_inputs())


def _emit_binary(ctx: OpContext, op: str, left: Value, right: Value) -> Value:
    if op == "mul" and isinstance(right, AttentionScores):
        left, right = right, left
    if isinstance(left, AttentionScores) and not left.has_softmax and op in ("mul", "div"):
        is_scalar = set(right.shape) <= {1} and len(right.shape) <= len(left.shape)
        if not isinstance(right, Constant) or not is_scalar or not right.is_static:
            raise ValueError("attention scores can be scaled only by a static scalar")
        return replace(left, scale=left.scale * right.array.item() ** (1 if op == "mul" else -1))
    if not isinstance(left, View | Constant) or not isinstance(right, View | Constant):
        raise ValueError("each operand must be a feature map or a constant")
    shape = np.broadcast_shapes(left.shape, right.shape)
    views = [x for x in (left, right) if isinstance(x, View)]
    views = [view.reshape((1,) * (len(shape) - len(view.shape)) + view.shape) for view in views]
    if not views:
        raise ValueError("input 0 or input 1 must be a feature map")
    axes = tuple(map(_broadcast_axes, *(view.axes for view in views)))
    # An operand's image count, pixel count and channel count must each be 1 or the output's.
    if tuple(map(compute_length, axes)) != shape or any(
        compute_length(chain(*view.axes), type) not in (1, compute_length(chain(*axes), type))
        for view in views
        for type in ("batch", "pixel", "channel")
    ):
        raise ValueError(f"broadcasting {left.shape} with {right.shape} must not create new axes")
    operands = (
        ctx.graph.materialize(x) if isinstance(x, View) else _lower_constant_operand(ctx, x, axes)
        for x in (left, right)
    )
    return replace(ctx.graph.make_view(ctx.activations.add(op, *operands)), axes=axes)


def _broadcast_axes(left: Axis, right: Axis = ()) -> Axis:
    if left and right and left != right:
        raise ValueError("the operands must have their pixels and channels on the same axes")
    return left or right


def _lower_constant_operand(ctx: OpContext, constant: Constant, axes: tuple[Axis, ...]) -> float:
    """Return `constant` as a float, or as the index of a [1, C, 1, 1] weight node."""
    if not constant.is_static:
        raise ValueError("a constant operand must not depend on the image size")
    if constant.array.size == 1 and abs(scalar := float(constant.array.item())) <= MAX_JSON_NUMBER:
        return scalar
    shape, factors = (1,) * (len(axes) - len(constant.shape)) + constant.shape, list(chain(*axes))
    # Split each axis into its batch, pixel and channel factors. A broadcast factor has length 1.
    pairs = zip(shape, axes, strict=True)
    array = constant.array.reshape([x.length if n > 1 else 1 for n, axis in pairs for x in axis])
    first_pixel = array[tuple(slice(None if factor.type == "channel" else 1) for factor in factors)]
    if not np.array_equal(np.broadcast_to(first_pixel, array.shape), array, equal_nan=True):
        raise ValueError("a constant operand must not vary over pixels (such as an anchor grid)")
    lengths = [factor.length if factor.type == "channel" else 1 for factor in factors]
    return ctx.graph.add_weight(np.broadcast_to(first_pixel, lengths).reshape(1, -1, 1, 1))
