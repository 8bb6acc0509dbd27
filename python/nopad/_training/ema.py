"""An exponential moving average (EMA) of a model's weights."""

from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from nopad import _C

# The decay starts low, or the average of a short run would stay near the initial weights.
_WARM_UP_STEPS = 10


class EmaState(TypedDict):
    """The state of `ModelEma`. Checkpoints store it, so the keys must not change."""

    steps: int
    tensors: dict[str, Tensor]


class ModelEma:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay, self._steps = model, decay, 0
        self._tensors = {key: tensor.clone() for key, tensor in self._get_weights().items()}

    def _get_weights(self) -> dict[str, Tensor]:
        state = self._model.state_dict()
        return {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}

    def update(self) -> None:
        self._steps += 1
        decay = min(self._decay, self._steps / (self._steps + _WARM_UP_STEPS - 1))
        averages, weights = list(self._tensors.values()), list(self._get_weights().values())
        get_ema_multi_avg_fn(decay)(averages, weights, self._steps)

    def apply_to(self, file: _C.ModelFile) -> _C.ModelFile:
        """Return a copy of `file` that has the averaged weights."""
        tensors = dict(file.tensors)
        for key in tensors.keys() & self._tensors.keys():
            average = self._tensors[key]
            tensors[key] = average.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return _C.ModelFile(file.metadata, tensors)

    def state_dict(self) -> EmaState:
        return {"steps": self._steps, "tensors": self._tensors}

    def load_state_dict(self, state: EmaState) -> None:
        self._steps = state["steps"]
        for key, tensor in self._tensors.items():
            tensor.copy_(state["tensors"][key])
