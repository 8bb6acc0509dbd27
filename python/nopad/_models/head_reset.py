"""Resizes a class prediction layer for a new list of classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from nopad._tracing.replay import TracedModule

LabelMap = Sequence[int | None]  # For each new label, the old label whose weights it inherits.

PRIOR_BIAS = -4.6  # The logit of 1%, the initial score of a new class in a sigmoid head.


def get_builtin_head(model: nn.Module, name: str) -> Any:
    if isinstance(module := model.get_submodule(name), TracedModule):
        raise ValueError(f"--weights: {name} is not torchvision's, so its classes cannot change")
    return module


def remap_outputs(
    layer: nn.Module, old_labels: LabelMap, std: float, rows_per_class: int = 1, bias: float = 0
) -> None:
    """Copy old class `old_labels[i]` to class i. For None, use N(0, `std`) weights and `bias`."""
    for name, scale, mean in (("weight", std, 0), ("bias", 0, bias)):
        if (parameter := getattr(layer, name)) is not None:
            old_rows = parameter.detach().split(rows_per_class)
            new_rows = [
                torch.randn_like(old_rows[0]) * scale + mean if label is None else old_rows[label]
                for label in old_labels
            ]
            setattr(layer, name, nn.Parameter(torch.cat(new_rows)))
    attribute = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
    setattr(layer, attribute, len(old_labels) * rows_per_class)


def remap_anchor_outputs(layer: Any, old_labels: LabelMap, old_count: int, bias: float) -> None:
    """Apply `remap_outputs` to a layer that has `old_count` class outputs for each anchor."""
    anchor_offsets = range(0, layer.weight.shape[0], old_count)
    old_channels = [
        None if label is None else offset + label
        for offset in anchor_offsets
        for label in old_labels
    ]
    remap_outputs(layer, old_channels, std=0.01, bias=bias)
