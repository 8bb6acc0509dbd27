"""Keeps labels on the host for transformers' losses, which index them image by image."""

from typing import Any

import torch
from torch import Tensor

from nopad._batches.dispatch import Kwargs, TorchFunction


class HostTensor(Tensor):
    """A CPU tensor that `torch.cat` uploads to `target_device`. Indexing stays on the CPU."""

    target_device: torch.device

    @staticmethod
    def wrap(tensor: Tensor, target_device: torch.device) -> "HostTensor":
        wrapped: HostTensor = tensor.as_subclass(HostTensor)
        wrapped.target_device = target_device
        return wrapped

    @classmethod
    def __torch_function__(
        cls, function: TorchFunction, types: object, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function is torch.cat:
            return result.to(args[0][0].target_device, non_blocking=True)
        if function is Tensor.__getitem__:
            return cls.wrap(result, args[0].target_device)
        return result
