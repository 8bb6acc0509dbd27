"""Pointwise functions, which run directly on a batch's [pixels, channels] tensor, `values`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nopad import _C
from nopad._batches.dispatch import MAP_HINT, TorchFunction, implements, is_func_transform_active
from nopad._batches.lowering import Operand
from nopad._batches.memory_format import requests_channels_last
from nopad._batches.tensor_like import FeatureBatch

# {torch function name: graph operator}. A reflected function, such as __rsub__, swaps its operands.
ALIASES = {"clip": "clamp", "divide": "div", "multiply": "mul", "true_divide": "div"}
REFLECTED = {"__rdiv__": "div", "__rpow__": "pow", "__rsub__": "sub", "__rtruediv__": "div"}
_FUNCTION_NAMES = [
    *(signature.name for signature in _C.get_pointwise_signatures()),
    *ALIASES,
    *REFLECTED,
    *("clamp_min", "dropout", "isfinite"),
    *("bfloat16", "clone", "contiguous", "cpu", "cuda", "double", "float", "half", "to"),
]


def _broadcast_to_values(operand: Operand, batch: FeatureBatch) -> Tensor:
    """Return `operand` in a shape that broadcasts over `batch.values`."""
    if isinstance(operand, FeatureBatch):
        if operand.sizes != batch.sizes:
            raise ValueError(f"the images differ in size: {batch} and {operand}")
        if operand.channel_axis != batch.channel_axis:
            raise ValueError("one ImageBatch operand is permuted and the other is not")
        return operand.values
    if operand.dim() == 0:
        return operand
    image_count, *spatial_dims = (1, 1, 1, *operand.shape)[-4:]
    channel_count = spatial_dims.pop(batch.channel_axis - 1)
    if operand.dim() > 4 or spatial_dims != [1, 1] or image_count not in (1, len(batch.sizes)):
        raise ValueError(
            f"a tensor of shape {list(operand.shape)} does not broadcast over {batch}: {MAP_HINT}"
        )
    per_image = operand.reshape(image_count, channel_count)
    if image_count == 1:
        return per_image
    if per_image.is_floating_point() and not is_func_transform_active():
        return _C.segment_broadcast(per_image, batch.offsets)
    pixel_counts = torch.tensor(batch.offsets, device=operand.device).diff()
    return per_image.repeat_interleave(pixel_counts, dim=0)


def _run_pointwise(
    function: TorchFunction,
    *args: object,
    memory_format: torch.memory_format | None = None,
    **kwargs: object,
) -> FeatureBatch:
    batch = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, FeatureBatch))
    default = torch.contiguous_format if function is Tensor.contiguous else torch.preserve_format
    is_channels_last = requests_channels_last(memory_format or default, batch)

    def unwrap(arg: object) -> object:
        return _broadcast_to_values(arg, batch) if isinstance(arg, (Tensor, FeatureBatch)) else arg

    values = function(*map(unwrap, args), **{name: unwrap(arg) for name, arg in kwargs.items()})
    if values is batch.values:
        if is_channels_last == batch.emulates_channels_last or values.shape[1] == 1:
            return batch
        values = values.clone()  # torch would copy here to change the memory format.
    output = batch.with_values(values)
    output.emulates_channels_last = is_channels_last
    return output


@implements(Tensor.expand_as, accepts_permuted=True)
def _expand_as(input: Operand, other: Operand) -> FeatureBatch:
    if not isinstance(other, FeatureBatch):
        raise ValueError(f"an ImageBatch cannot be expanded to a dense tensor: {MAP_HINT}")
    return other.with_values(_broadcast_to_values(input, other).expand_as(other.values))


for _name in _FUNCTION_NAMES:
    for _namespace in (torch, F, Tensor):
        for _function in (getattr(_namespace, _name, None), getattr(_namespace, _name + "_", None)):
            if callable(_function):
                implements(_function, accepts_permuted=True)(partial(_run_pointwise, _function))
