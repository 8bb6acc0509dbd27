"""The base classes of the batch types. Most methods call the C++ class of the same name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, ClassVar, Self, overload

import torch
from torch import Tensor


class EqualityGuard:
    """Makes `==` raise: by default it tests identity, but callers expect an elementwise result."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EqualityGuard | Tensor | Number):
            raise TypeError("a batch does not support == or !=: compare batch.values, or use `is`")
        return NotImplemented

    __hash__ = object.__hash__


@dataclass(eq=False, repr=False)
class RaggedBatch(EqualityGuard):
    """Per-image tensors of different lengths, concatenated along axis 0 of `values`."""

    values: Tensor
    _native: ClassVar[Any]  # The bindings of the subclass's C++ methods.

    @classmethod
    def from_list(cls, tensors: Iterable[Tensor]) -> Self:
        """Copy one tensor for each image into a new batch."""
        items = list(tensors)
        for index, item in enumerate(items):
            if not isinstance(item, Tensor):
                type_name = type(item).__name__
                raise TypeError(f"{cls.__name__}: item {index} must be a tensor, got {type_name}")
        batch: Self = cls._native.from_list(items)
        return batch

    @classmethod
    def cat(cls, batches: Iterable[Self]) -> Self:
        """Concatenate the images of `batches`, in order."""
        batch: Self = cls._native.cat(list(batches))
        return batch

    def __len__(self) -> int:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Self: ...
    def __getitem__(self, index: object) -> object:
        """Return a view of one image, or a sub-batch: a view if its indices are consecutive."""
        return self._select_images(index)

    def _select_images(self, index: object) -> object:
        if isinstance(index, slice):
            index = list(range(len(self))[index])
        if isinstance(index, list) and not any(isinstance(item, bool) for item in index):
            return self._native.select(self, index)
        if isinstance(index, Sequence) or not hasattr(index, "__index__"):
            raise TypeError(
                f"{type(self).__name__} is indexed by image: expected an integer, a slice or a "
                f"list of integers, got {index!r}"
            )
        return self._native.get(self, index.__index__())

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __repr__(self) -> str:
        return str(self._native.describe(self))

    def unbind(self) -> list[Tensor]:
        """Return a view of each image."""
        return list(self._native.unbind(self))

    def to_padded(self, fill: float = 0.0) -> Tensor:
        """Return a dense tensor in which each image is padded with `fill` to the largest size."""
        padded: Tensor = self._native.to_padded(self, fill)
        return padded

    def with_values(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert `values`, with the arguments of `Tensor.to`."""
        return self.with_values(self.values.to(*args, **kwargs))

    def pin_memory(self) -> Self:
        return self.with_values(self.values.pin_memory())

    def detach(self) -> Self:
        return self.with_values(self.values.detach())

    def clone(self) -> Self:
        return self.with_values(self.values.clone())

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    def _validate_values(self) -> None:
        if not isinstance(self.values, Tensor):
            type_name = type(self.values).__name__
            raise TypeError(f"{type(self).__name__}: values must be a tensor, got {type_name}")
        # torch.compile cannot call the extension. Each operator still validates its inputs.
        if not torch.compiler.is_compiling():
            self.values = self._native.get_validated_values(self)


@dataclass(eq=False, repr=False)
class SegmentedBatch(RaggedBatch):
    """A batch in which image `i` has the rows `values[offsets[i] : offsets[i + 1]]`."""

    offsets: Sequence[int]

    def __post_init__(self) -> None:
        self.offsets = tuple(self.offsets)
        self._validate_values()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def from_padded(cls, padded: Tensor, counts: Sequence[int]) -> Self:
        """Copy the first `counts[i]` rows of each image in `padded` [N, rows, ...]."""
        batch: Self = cls._native.from_padded(padded, list(counts))
        return batch
