"""Converts between torchvision's detectors and nopad's wrappers."""

from copy import deepcopy
from functools import partial
from math import log2
from typing import Any

from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from nopad._families.conversion import grid_anchors
from nopad._models.dense import WrappedFCOS, WrappedRetinaNet, WrappedSSD
from nopad._models.model import require_model
from nopad._models.override_checks import call_as_instance_of
from nopad._models.query.model import QueryModel
from nopad._models.rcnn import RCNN
from nopad._models.rcnn_config import get_pooler_strides
from nopad._models.torchvision_types import TorchvisionModel
from nopad._models.wrapped import WrappedModel
from nopad._tracing.adapters import remove_adapters

# The attributes of a wrapped model that `to_torchvision` does not copy.
_WRAPPER_ATTRIBUTES = (
    "_size_divisible compact_masks tile white graph_runner backbone_info _source_watcher "
    "loss_override_class generate_sampler_keys"
)


def from_torchvision(model: nn.Module, size_divisible: int | None = None) -> Any:
    """Wrap a torchvision R-CNN, RetinaNet, FCOS or SSD, sharing its layers and parameters.

    Each image gets torchvision's result for a batch of only that image, which is padded to the
    model's `size_divisible`: 32, except in SSD. With `size_divisible=1`, no pixel is added.
    """
    for wrapper_type in (WrappedRetinaNet, WrappedFCOS, WrappedSSD):
        if isinstance(model, wrapper_type.torchvision_type) and not isinstance(model, WrappedModel):
            return wrapper_type(model, size_divisible)
    return RCNN(model, size_divisible)


def to_torchvision(model: nn.Module) -> TorchvisionModel:
    """Return a copy that runs torchvision's code, with the same results at a batch size of 1."""
    if isinstance(require_model(model), QueryModel):
        raise TypeError("model is a transformer detector: model.source is its transformers model")
    if not isinstance(model, WrappedModel):
        raise TypeError("model is a YOLO, which torchvision cannot run: use nopad.Detector(model)")
    if model.tile:
        raise ValueError(
            f"torchvision has no tiled inference: model.tile must be None, got {model.tile}"
        )
    model.backbone_info.update(model)
    strides = model.backbone_info.strides
    model_type = getattr(model, "loss_override_class", None) or model.torchvision_type
    state = {}
    for name, value in vars(model).items():
        if getattr(value, "func", None) is call_as_instance_of:  # A method of the user's subclass.
            model_type = value.args[0]
        elif name not in _WRAPPER_ATTRIBUTES.split():
            state[name] = value
    unwrapped = object.__new__(model_type)
    vars(unwrapped).update(deepcopy(state, {id(model): unwrapped}))
    remove_adapters(unwrapped)
    unwrapped.transform.size_divisible = model.size_divisible
    for module in unwrapped.modules():
        if isinstance(module, MultiScaleRoIAlign):
            # Otherwise torchvision would estimate the scales from the first image.
            pooled = get_pooler_strides(module, strides)
            if any(stride_y != stride_x for stride_y, stride_x in pooled):
                raise ValueError(f"torchvision's pooler needs equal y and x strides, got {pooled}")
            module.scales = [1 / stride for stride, _ in pooled]
            levels = (round(log2(stride)) for stride, _ in (pooled[0], pooled[-1]))
            module.map_levels = LevelMapper(*levels, module.canonical_scale, module.canonical_level)
        elif isinstance(module, AnchorGenerator) and model.uses_exact_strides():
            module.grid_anchors = partial(grid_anchors, module, list(strides.values()))
    return unwrapped
