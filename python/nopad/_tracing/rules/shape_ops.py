"""Tracing rules, which add graph nodes, for views, copies, casts, dropout and stochastic depth."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from nopad._batches.head_output import flatten_varargs
from nopad._batches.tensor_like import FeatureBatch
from nopad._tracing.rules.pointwise import trace_operand
from nopad._tracing.tracer import Tracer, register_rule


def _reshape_to_output(tracer: Tracer, node: int, input: Tensor) -> int:
    shape = tracer.meta_output.shape
    if tracer.is_batched(node) and shape[:1] != input.shape[:1]:
        raise NotImplementedError("a graph cannot change axis 0, which indexes images or boxes")
    return tracer.reshape(node, shape)


@register_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
@register_rule("view_as", "reshape_as")
def _trace_reshape(tracer: Tracer, input: Tensor, *_: object, **__: object) -> int | None:
    if isinstance(input, FeatureBatch):  # The output is a lazy view from `head_output`.
        return None
    if tracer.meta_output.dtype != input.dtype:
        raise NotImplementedError("a graph cannot view a tensor as another dtype")
    return _reshape_to_output(tracer, tracer.get_node(input), input)


@register_rule("permute")
def _trace_permute(
    tracer: Tracer, input: Tensor, *args: int | Sequence[int], dims: Sequence[int] = ()
) -> int:
    if isinstance(input, FeatureBatch):
        return tracer.get_node(input)
    order = [axis % input.dim() for axis in dims or flatten_varargs(args)]
    return tracer.add("permute", input, dims=order)


@register_rule("transpose", "t", "T", "mT")
def _trace_transpose(tracer: Tracer, input: Tensor, dim0: int = -2, dim1: int = -1) -> int:
    order = list(range(input.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    if [input.shape[axis] for axis in order] != list(tracer.meta_output.shape):
        raise NotImplementedError(f"a graph supports T only in 2 dimensions, got {input.dim()}")
    return tracer.add("permute", input, dims=order)


@register_rule("__getitem__")
def _trace_getitem(tracer: Tracer, input: Tensor, index: Any) -> int:
    # None inserts an axis, which the final reshape handles.
    items = [item for item in (index if isinstance(index, tuple) else [index]) if item is not None]
    if not all(isinstance(item, int | slice) or item is Ellipsis for item in items):
        raise NotImplementedError("a graph supports indexing only with integers and slices")
    if Ellipsis in items:
        position = items.index(Ellipsis)
        items[position : position + 1] = [slice(None)] * (input.dim() - len(items) + 1)
    node, shape = tracer.get_node(input), list(input.shape)
    for axis, item in enumerate(items):
        if item == slice(None):
            continue
        axis_slice = item if isinstance(item, slice) else slice(item, item + 1 or None)
        selected = range(shape[axis])[axis_slice]
        if selected.step != 1:
            raise NotImplementedError(f"a graph requires a slice step of 1, got {selected.step}")
        node = tracer.add("narrow", node, dim=axis, start=selected.start, length=len(selected))
        shape[axis] = len(selected)
    if isinstance(input, FeatureBatch) or shape == list(tracer.meta_output.shape):
        return node
    return _reshape_to_output(tracer, node, input)


@register_rule("expand", "expand_as")
def _trace_expand(tracer: Tracer, input: Tensor, *_: object) -> None:
    is_ragged = isinstance(tracer.meta_output, FeatureBatch)
    node = trace_operand(tracer, input) if is_ragged else tracer.get_node(input)
    tracer.bind(tracer.meta_output, node, is_expanded=True)


@register_rule("contiguous", "clone")
def _trace_copy(tracer: Tracer, input: Tensor, **_: object) -> int:
    return tracer.get_node(input)


@register_rule("to", "type_as", "float", "double", "half", "bfloat16")
def _trace_cast(tracer: Tracer, input: Tensor, *_: object, **__: object) -> int:
    """Omit the cast: a graph has one dtype. Casts matter under autocast, so train eagerly."""
    output = tracer.meta_output
    if not (input.is_floating_point() and output.is_floating_point()):
        raise NotImplementedError(f"a graph cannot convert {input.dtype} to {output.dtype}")
    tracer.trace.needs_eager |= tracer.is_batched(tracer.get_node(input))
    return tracer.get_node(input)


@register_rule("detach")
def _trace_detach(tracer: Tracer, input: Tensor) -> int:
    return tracer.add("detach", input)


def _trace_dropout(
    op: str,
    tracer: Tracer,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    **kwargs: bool,
) -> int:
    is_active = p and kwargs.get("train", training)  # torch.dropout names the flag `train`.
    return tracer.add(op, input, p=p) if is_active else tracer.get_node(input)


for _op in ("dropout", "dropout2d"):
    register_rule(_op)(partial(_trace_dropout, _op))


def _add_random_node(op: str, tracer: Tracer, **attributes: float) -> int:
    """Add a stochastic depth mask. Its input, node 0, only provides the batch size."""
    shape = list(tracer.meta_output.shape)
    if not shape or shape[0] == 0 or prod(shape[1:]) != 1:
        raise NotImplementedError(f"a graph allows at most 1 random value per image, got {shape}")
    return tracer.add(op, 0, shape=[1 if shape[0] == 1 else -1, *shape[1:]], **attributes)


@register_rule("bernoulli_")
def _trace_bernoulli(tracer: Tracer, input: Tensor, p: float = 0.5) -> int:
    if not isinstance(p, float | int):
        raise NotImplementedError(f"bernoulli_: a graph requires a scalar p, got {type(p)}")
    return _add_random_node("bernoulli", tracer, p=p)


@register_rule("rand")
def _trace_rand(tracer: Tracer, *_: object, **__: object) -> int:
    return _add_random_node("uniform", tracer)
