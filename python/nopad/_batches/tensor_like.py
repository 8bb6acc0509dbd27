"""Lets a batch act as a 4-D tensor in torch's functions, methods and operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from numbers import Number
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from nopad._batches.dispatch import (
    HANDLERS,
    MAP_HINT,
    Args,
    Kwargs,
    TorchFunction,
    dispatch,
    get_active_tracer,
)
from nopad._batches.memory_format import MemoryFormatMixin
from nopad._batches.ragged import EqualityGuard

ImageSizes = Sequence[tuple[int, int]]

_FORWARDED_ATTRIBUTES = ("dtype", "device", "requires_grad", "is_cuda", "is_floating_point")


@dataclass(frozen=True, eq=False)
class RaggedDim:
    """The height or width in `ImageBatch.shape`, one per image. `interpolate` accepts it."""

    lengths: tuple[int, ...]  # The height or width of each image.
    axis: int  # 0 for a height and 1 for a width.
    values_id: int | None  # While tracing, the id() of the batch's `values`.

    def _raise_not_scalar(self, *_: object) -> NoReturn:
        raise TypeError(f"an ImageBatch has no single height or width to compute with: {MAP_HINT}")

    def __eq__(self, other: object) -> bool:
        """Compare two ragged dimensions. Raise if the result differs between images."""
        if isinstance(other, Number | Tensor):
            self._raise_not_scalar()
        if not isinstance(other, RaggedDim):
            return NotImplemented
        if tracer := get_active_tracer():
            tracer.record_size_comparison()
        results = {left == right for left, right in zip(self.lengths, other.lengths, strict=True)}
        return self._raise_not_scalar() if len(results) > 1 else all(results)

    def __hash__(self) -> int:
        return hash(self.lengths)

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_not_scalar
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _raise_not_scalar
    __truediv__ = __floordiv__ = __mod__ = _raise_not_scalar


def _make_dispatching_method(function: TorchFunction) -> TorchFunction:
    return lambda *args, **kwargs: dispatch(function, *args, **kwargs)


@dataclass(eq=False, repr=False)
class FeatureBatch(MemoryFormatMixin, EqualityGuard):
    """A ragged batch of feature maps: an `ImageBatch` (NCHW) or a `ChannelsLastBatch` (NHWC)."""

    values: Tensor  # [pixels, channels]
    sizes: ImageSizes  # The (height, width) of each image.

    @property
    def shape(self) -> tuple[Any, ...]:
        values_id = id(self.values) if get_active_tracer() else None
        dims: list[int | RaggedDim] = [
            RaggedDim(tuple(size[axis] for size in self.sizes), axis, values_id) for axis in (0, 1)
        ]
        dims.insert(self.channel_axis - 1, self.values.shape[1])
        return len(self.sizes), *dims

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first row of each image in `values`, followed by the total row count."""
        return tuple(accumulate((height * width for height, width in self.sizes), initial=0))

    def with_values(self, values: Tensor) -> Self:
        batch = type(self)(values, self.sizes)
        batch.emulates_channels_last = self.emulates_channels_last
        return batch

    def size(self, dim: int | None = None) -> int | RaggedDim | tuple[int | RaggedDim, ...]:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 4

    ndim = property(dim)

    @classmethod
    def __torch_function__(
        cls, function: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return dispatch(function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "values" or not hasattr(Tensor, name):
            raise AttributeError(f"ImageBatch has no attribute {name!r}")
        if name in _FORWARDED_ATTRIBUTES or name.startswith("new_"):
            return getattr(self.values, name)
        method = getattr(Tensor, name)
        if method not in HANDLERS:
            raise AttributeError(f"ImageBatch does not support {name}: {MAP_HINT}")
        return partial(dispatch, method, self)

    __add__ = __radd__ = _make_dispatching_method(torch.add)
    __mul__ = __rmul__ = _make_dispatching_method(torch.mul)
    __sub__ = _make_dispatching_method(torch.sub)
    __rsub__ = _make_dispatching_method(Tensor.__rsub__)
    __truediv__ = _make_dispatching_method(torch.div)
    __rtruediv__ = _make_dispatching_method(Tensor.__rtruediv__)
    __pow__ = _make_dispatching_method(torch.pow)
    __rpow__ = _make_dispatching_method(Tensor.__rpow__)
    __neg__ = _make_dispatching_method(torch.neg)
    __iadd__ = _make_dispatching_method(Tensor.add_)
    __isub__ = _make_dispatching_method(Tensor.sub_)
    __imul__ = _make_dispatching_method(Tensor.mul_)
    __itruediv__ = _make_dispatching_method(Tensor.div_)


class ChannelsLastBatch(FeatureBatch):
    """An `ImageBatch` after `permute(0, 2, 3, 1)`, for layers that operate on the last axis."""

    channel_axis = 3

    def __repr__(self) -> str:
        return f"a permuted ImageBatch of {self.values.shape[1]} channels and sizes {self.sizes}"

    def detach(self) -> Self:
        return self.with_values(self.values.detach())
