"""Represents an ONNX tensor as a view of a graph node's batch of variable-size feature maps.

The length of each axis is a product of factors of N, H * W or C. Shape [N, C, H, W] has one
factor per axis, and [N, heads, H * W, C / heads] splits the channels over two axes. So a reshape, a
transpose or a channel selection changes only the view, and emits no node.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple, Self

import numpy as np

from nopad._onnx.loader import Array
from nopad._onnx.memory_budget import check_channel_count

FactorType = Literal["batch", "pixel", "channel"]
Size = tuple[int, int]


class Factor(NamedTuple):
    type: FactorType
    length: int
    stride: int = 0  # The step in the flattened H * W pixels. 0 for batch and channel factors.


Axis = tuple[Factor, ...]


def merge_factors(factors: Iterable[Factor]) -> Axis:
    """Return the canonical form of an axis, with the fewest factors, so that axes compare equal."""
    axis: list[Factor] = []
    for factor in (factor for factor in factors if factor.length > 1):
        outer_stride = factor.stride * factor.length
        if axis and (axis[-1].type, axis[-1].stride) == (factor.type, outer_stride):
            factor = factor._replace(length=axis.pop().length * factor.length)
        axis.append(factor)
    return tuple(axis)


def compute_length(factors: Iterable[Factor], type: FactorType | None = None) -> int:
    return math.prod(factor.length for factor in factors if type in (None, factor.type))


def make_channel_axis(length: int) -> Axis:
    return merge_factors([Factor("channel", length)])


def make_nchw_axes(batch_size: int, channels: int, size: Size) -> tuple[Axis, ...]:
    rows, columns = Factor("pixel", size[0], size[1]), Factor("pixel", size[1], 1)
    factors = (Factor("batch", batch_size), Factor("channel", channels), rows, columns)
    return tuple(merge_factors([factor]) for factor in factors)


@dataclass(frozen=True, eq=False)
class View:
    node: int  # An index into `ImportedGraph.nodes`.
    size: Size  # The node's height and width for the example input.
    axes: tuple[Axis, ...]
    channels: Array  # The node's channel index for each channel of the view, in row-major order.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(compute_length, self.axes))

    @property
    def channel_grid(self) -> Array:
        """`channels`, reshaped to have one axis for each axis of the view."""
        return self.channels.reshape([compute_length(axis, "channel") for axis in self.axes])

    @property
    def batch_size(self) -> int:
        return compute_length(chain(*self.axes), "batch")

    def get_factor_types(self, axes: Iterable[int]) -> set[FactorType]:
        return {factor.type for axis in axes for factor in self.axes[axis]}

    def has_only_channels(self, axes: Iterable[int]) -> bool:
        return self.get_factor_types(axes) <= {"channel"}

    def check_nchw(self) -> None:
        if self.axes != make_nchw_axes(self.batch_size, len(self.channels), self.size):
            raise ValueError(f"the axes of the input {self.shape} must be in NCHW order")

    def with_node(self, node: int) -> Self:
        """Return a view with the same axes of a `node` whose channels are already in view order."""
        return replace(self, node=node, channels=np.arange(len(self.channels)))

    def with_axis(self, axis: int, factors: Iterable[Factor]) -> Self:
        axes = list(self.axes)
        axes[axis] = merge_factors(factors)
        return replace(self, axes=tuple(axes))

    def reshape(self, shape: Sequence[int]) -> Self:
        if math.prod(shape) != math.prod(self.shape) or min(shape, default=1) < 1:
            raise ValueError(f"cannot reshape {self.shape} to {tuple(shape)}")
        factors, axes = list(merge_factors(chain(*self.axes))), []
        for remaining_length in shape:
            axis = []
            while remaining_length > 1:
                factor = factors.pop(0)
                if remaining_length % factor.length:  # The factor is split over two axes.
                    inner_length, remainder = divmod(factor.length, remaining_length)
                    if remainder or factor.type == "batch":
                        raise ValueError(f"shape {tuple(shape)} mixes pixels, channels or images")
                    factors.insert(0, factor._replace(length=inner_length))
                    factor = Factor(factor.type, remaining_length, factor.stride * inner_length)
                axis.append(factor)
                remaining_length //= factor.length
            axes.append(merge_factors(axis))
        return replace(self, axes=tuple(axes))

    def transpose(self, perm: Sequence[int]) -> Self:
        channels = self.channel_grid.transpose(perm).ravel()
        return replace(self, axes=tuple(self.axes[axis] for axis in perm), channels=channels)

    def take(self, axis: int, indices: Sequence[int] | Array) -> Self:
        if not self.has_only_channels([axis]):
            raise ValueError(f"only channels can be indexed, but axis {axis} has pixels or images")
        if not len(indices):
            raise ValueError("the output must not be empty")
        check_channel_count(len(self.channels) // self.shape[axis] * len(indices))
        channels = self.channel_grid.take(indices, axis).ravel()
        return replace(self.with_axis(axis, make_channel_axis(len(indices))), channels=channels)
