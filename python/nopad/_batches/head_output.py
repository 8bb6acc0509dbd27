"""Lazy views for one-stage heads, which flatten [N, A * K, H, W] to [N, H * W * A, K] per level.

A is the anchor count per pixel, and K is `values_per_anchor`. An `ImageBatch` already stores its
elements in the flattened order, so the head's view, permute, reshape and cat copy no data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import torch

from nopad._batches.dispatch import Args, Kwargs, TorchFunction
from nopad._batches.image_batch import ImageBatch

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class RaggedHeadOutput:
    """Represents [N, H * W * A, K], concatenated along axis 1 over the pyramid `levels`."""

    levels: tuple[ImageBatch, ...]
    values_per_anchor: int

    @classmethod
    def __torch_function__(
        cls, function: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if function not in (torch.cat, torch.concat):
            raise NotImplementedError(f"a ragged head output does not support {function.__name__}")
        handler: TorchFunction = _concat_levels
        return handler(*args, **kwargs or {})

    def contiguous(self) -> Self:
        return self


def _concat_levels(tensors: Sequence[RaggedHeadOutput], dim: int = 0) -> RaggedHeadOutput:
    if dim not in (1, -2):
        raise ValueError(f"cat: dim must be 1 for ragged head outputs, got {dim}")
    last_dims = {output.values_per_anchor for output in tensors}
    if len(last_dims) != 1:
        raise ValueError(f"cat: head outputs differ in their last dimension: {sorted(last_dims)}")
    return RaggedHeadOutput(sum((output.levels for output in tensors), ()), *last_dims)


@dataclass(frozen=True, eq=False)
class PerAnchorView:
    """Represents [N, A, K, H, W], or [N, H, W, A, K] if `is_permuted`."""

    features: ImageBatch
    values_per_anchor: int
    is_permuted: bool = False

    def permute(self, *dims: int | Sequence[int]) -> "PerAnchorView":
        if self.is_permuted or flatten_varargs(dims) != (0, 3, 4, 1, 2):
            raise ValueError(f"permute: expected (0, 3, 4, 1, 2) on [N, A, K, H, W], got {dims}")
        return PerAnchorView(self.features, self.values_per_anchor, is_permuted=True)

    def contiguous(self) -> Self:
        return self

    def reshape(self, *shape: int | Sequence[int]) -> RaggedHeadOutput:
        expected = (len(self.features), -1, self.values_per_anchor)
        if not self.is_permuted or flatten_varargs(shape) != expected:
            raise ValueError(
                f"a per-anchor view must be permuted and then reshaped to {expected}, got {shape}"
            )
        return RaggedHeadOutput((self.features,), self.values_per_anchor)

    view = reshape


def flatten_varargs(args: Sequence[T | Sequence[T]]) -> tuple[T, ...]:
    """Return the sizes or axes in `args`, which torch accepts separately or as one sequence."""
    return tuple(item for arg in args for item in (arg if isinstance(arg, Sequence) else [arg]))
