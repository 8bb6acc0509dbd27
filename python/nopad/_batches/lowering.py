"""Lowers torch functions to graph nodes. `EagerBuilder` runs the nodes; the tracer records them."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nopad import _C
from nopad._batches.dispatch import Kwargs, TorchFunction, implements, is_func_transform_active
from nopad._batches.image_batch import ImageBatch
from nopad._batches.tensor_like import ChannelsLastBatch, FeatureBatch, RaggedDim

Operand = Tensor | FeatureBatch
NodeOutput = Operand | int  # A value in an eager call, and a node index in a trace.
SpatialDim = int | RaggedDim

# {torch function name: function that adds its nodes to a trace}. `_tracing.rules` adds more.
RULES: dict[str, TorchFunction] = {}


class UnsupportedOpError(NotImplementedError):
    """No graph operator implements the function with these arguments."""


class NodeBuilder(Protocol):
    def add(self, op: str, *inputs: NodeOutput | None, **attributes: object) -> NodeOutput:
        """Add a node of the registered operator `op`. Attributes that are None are omitted."""

    def reshape(self, input: NodeOutput, shape: Sequence[int]) -> NodeOutput:
        """Reshape a dense value."""

    def get_size_reference(self, height: SpatialDim, width: SpatialDim) -> NodeOutput:
        """Return a placeholder feature map of this size, to pass as a resize target."""


class EagerBuilder:
    """Runs each node as it is added."""

    def __init__(self, batch: FeatureBatch) -> None:
        self._batch = batch

    def add(self, op: str, *inputs: NodeOutput | None, **attributes: object) -> NodeOutput:
        output = run_node(op, inputs, attributes, check_shapes=False)
        if isinstance(self._batch, ChannelsLastBatch) and isinstance(output, ImageBatch):
            return ChannelsLastBatch(output.values, output.sizes)
        return output

    def reshape(self, input: NodeOutput, shape: Sequence[int]) -> NodeOutput:
        return self.add("reshape", input, shape=shape)

    def get_size_reference(self, height: SpatialDim, width: SpatialDim) -> NodeOutput:
        heights, widths = (
            dim.lengths if isinstance(dim, RaggedDim) else [dim] * len(self._batch.sizes)
            for dim in (height, width)
        )
        sizes = list(zip(heights, widths, strict=True))
        return ImageBatch(torch.empty(sum(h * w for h, w in sizes), 1, device="meta"), sizes)


def run_node(
    op: str, inputs: Sequence[Any], attributes: Kwargs, *, check_shapes: bool
) -> ImageBatch | Tensor:
    nchw_inputs = [
        ImageBatch(input.values, input.sizes) if isinstance(input, ChannelsLastBatch) else input
        for input in inputs
    ]
    attributes = {name: value for name, value in attributes.items() if value is not None}
    attributes_json = json.dumps(attributes, default=lambda scalar: scalar.item())
    return _C.run_node(op, attributes_json, nchw_inputs, check_shapes)


def apply_per_image(
    function: TorchFunction, input: ImageBatch, *args: object, **kwargs: object
) -> ImageBatch:
    """Call `function` on each image, with each `RaggedDim` replaced by that image's size."""
    image_indices = iter(range(len(input)))

    def apply_to_image(image: Tensor) -> Tensor:
        index = next(image_indices)
        image_args, image_kwargs = tree_map_only(
            RaggedDim,
            lambda dim: dim.lengths[index],
            (args, kwargs),
            is_leaf=lambda value: isinstance(value, RaggedDim),
        )
        # torch's sums are more accurate in the contiguous format than in channels last.
        output: Tensor = function(image.contiguous(), *image_args, **image_kwargs)
        return output

    return input.map(apply_to_image)


def apply_to_values(
    function: TorchFunction, input: FeatureBatch, *args: object, **kwargs: object
) -> FeatureBatch:
    """Call `function`, which must ignore pixel positions, on `input.values` [pixels, channels]."""
    return input.with_values(function(input.values, *args, **kwargs))


def lowers(
    *functions: TorchFunction,
    fallback: TorchFunction | None = apply_per_image,
    accepts_permuted: bool = False,
) -> Callable[[TorchFunction], TorchFunction]:
    """Register a lowering, which takes a `NodeBuilder` and then its torch function's arguments.

    Eager calls run `fallback(function, *args)` after an `UnsupportedOpError` or under `torch.func`.
    """

    def register(lowering: TorchFunction) -> TorchFunction:
        for function in functions:
            RULES[function.__name__] = lowering
            handler = partial(_run_lowering, lowering, fallback and partial(fallback, function))
            implements(function, accepts_permuted=accepts_permuted)(handler)
        return lowering

    return register


def _run_lowering(
    lowering: TorchFunction, fallback: TorchFunction | None, *args: object, **kwargs: object
) -> object:
    if not (fallback and is_func_transform_active()):
        try:
            leaves = tree_leaves((args, kwargs), lambda value: isinstance(value, FeatureBatch))
            batch = next(leaf for leaf in leaves if isinstance(leaf, FeatureBatch))
            return lowering(EagerBuilder(batch), *args, **kwargs)
        except UnsupportedOpError:
            if not fallback:
                raise
    return fallback(*args, **kwargs)
