"""Implements --save-half, which converts the weights that lose little accuracy to float16."""

from itertools import pairwise

from torch import Tensor, nn

from nopad import _C
from nopad._models.yolo.network import ConvWeights

# Weights in float16's normal range pass this limit: their relative error is at most 2^-11.
_MAX_RELATIVE_ERROR = 1e-3
_DEFAULT_EPS = 1e-5  # hard-coded in the frozen batch norms of transformers


def to_float16(file: _C.ModelFile, model: nn.Module) -> _C.ModelFile:
    """Convert conv and linear weights. Normalization stays float32: variances may overflow."""
    safe_ids: set[int] = set()
    leaves = [module for module in model.modules() if not any(module.children())]
    leaves.append(nn.Identity())
    for layer, next_layer in pairwise(leaves):
        if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | ConvWeights):
            continue
        # A following batch norm may amplify the rounding error of tiny weights.
        scale: Tensor | float = 1
        variance: Tensor | None = getattr(next_layer, "running_var", None)
        if variance is not None and isinstance(layer, nn.Conv2d):
            scale = (variance + getattr(next_layer, "eps", _DEFAULT_EPS)).rsqrt()
            if isinstance(next_layer.weight, Tensor):
                scale = scale * next_layer.weight
        for weight in layer.parameters():
            if _is_float16_safe(weight, scale):
                safe_ids.add(id(weight))
    tensors = dict(file.tensors)
    for key, weight in model.named_parameters():
        if id(weight) in safe_ids and key in tensors:
            tensors[key] = tensors[key].half()
    return _C.ModelFile(file.metadata, tensors)


def _is_float16_safe(tensor: Tensor, scale: Tensor | float) -> bool:
    columns = tensor.detach().reshape(len(tensor), -1).T  # one for each output channel
    error = ((columns - columns.half()) * scale).norm()
    return bool(error <= _MAX_RELATIVE_ERROR * (columns * scale).norm())
