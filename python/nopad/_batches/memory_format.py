"""Tracks the memory format that torch would use for a batch's images.

A batch's `values` is always channels last. But torch's `contiguous` returns either its input or a
copy, depending on the format, and a batch must do the same for in-place operations to match torch.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

_RETURNS_CHANNELS_LAST = ("linear", "layer_norm", "rms_norm", "call_graph_op")


class MemoryFormatMixin:
    values: Tensor
    channel_axis: ClassVar[int]  # The logical axis: 1, or 3 after permute(0, 2, 3, 1).
    emulates_channels_last = False  # True if the equivalent torch tensor would be channels last.


def infer_channels_last(function_name: str, arguments: Sequence[object]) -> bool:
    """Return whether torch would store the function's output with its channels innermost."""
    if function_name in _RETURNS_CHANNELS_LAST:
        return True
    if function_name == "instance_norm":
        return False
    if function_name in ("cat", "concat") and isinstance(arguments[0], Sequence):
        return all(batch.emulates_channels_last for batch in arguments[0])
    if function_name in ("conv2d", "conv_transpose2d") and any(map(_is_channels_last, arguments)):
        return True
    # With C == 1 the two formats are identical, so use the format of the first batch with C > 1.
    batches = (argument for argument in arguments if isinstance(argument, MemoryFormatMixin))
    return max(batches, key=lambda batch: batch.values.shape[1] > 1).emulates_channels_last


def _is_channels_last(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.dim() == 4 and weight.stride(1) < weight.stride(3)


def requests_channels_last(memory_format: torch.memory_format, batch: MemoryFormatMixin) -> bool:
    """Return whether converting `batch` to `memory_format` would put its channels innermost."""
    if memory_format == torch.preserve_format:
        return batch.emulates_channels_last
    return (memory_format == torch.channels_last) != (batch.channel_axis == 3)
