"""Implements --freeze, which keeps modules' weights and batch norm statistics constant."""

import json
from collections.abc import Sequence

from torch import nn

from nopad import _C

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class LayerFreezer:
    def __init__(self, model: nn.Module, patterns: Sequence[str]) -> None:
        """Freeze the modules whose dotted path contains a pattern. Call `model.train()` first."""
        keys = [key for key, _ in model.named_parameters()]
        for pattern in patterns:
            if pattern.isdigit() or not any(_matches_any(key, [pattern]) for key in keys):
                names = ", ".join(sorted({key.partition(".")[0] for key in keys}))
                raise ValueError(f"--freeze: the model has no module {pattern!r}, but has {names}")
        trainable = {
            key: weight for key, weight in model.named_parameters() if weight.requires_grad
        }
        self._keys = {key for key in trainable if _matches_any(key, patterns)}
        if patterns and self._keys == trainable.keys():
            raise ValueError("--freeze leaves nothing to learn")
        for key in self._keys:
            trainable[key].requires_grad_(False)
        for name, module in model.named_modules():
            if isinstance(module, BATCH_NORMS) and _matches_any(name, patterns):
                module.eval()

    def unfreeze_in_file(self, file: _C.ModelFile) -> _C.ModelFile:
        """Remove --freeze's keys from the "frozen" metadata, so that later runs train them."""
        frozen_keys = [key for key in json.loads(file.metadata["frozen"]) if key not in self._keys]
        return _C.ModelFile(file.metadata | {"frozen": json.dumps(frozen_keys)}, file.tensors)


def _matches_any(key: str, patterns: Sequence[str]) -> bool:
    return any(f".{pattern}." in f".{key}." for pattern in patterns)
