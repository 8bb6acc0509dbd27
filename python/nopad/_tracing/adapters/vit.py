"""Ragged `forward` methods for transformers' DINOv2 backbone and RF-DETR's windowed variant."""

import sys
from math import isqrt
from typing import TYPE_CHECKING

from torch import Tensor

from nopad._batches.functions import call_token_op, to_channels_first, to_channels_last
from nopad._tracing.adapters.registry import check_not_replaced, register_transformers_adapter

if TYPE_CHECKING:
    from transformers import Dinov2Backbone


@register_transformers_adapter("Backbone.forward", dinov2="Dinov2", rf_detr="RfDetrDinov2")
def _forward_backbone(backbone: "Dinov2Backbone", pixel_values: Tensor) -> object:
    config, embeddings = backbone.config, backbone.embeddings
    for module in (backbone, backbone.encoder, embeddings, embeddings.patch_embeddings):
        check_not_replaced(module, "transformers")
    if not config.reshape_hidden_states:
        raise NotImplementedError("the backbone requires config.reshape_hidden_states=True")
    is_windowed = hasattr(config, "num_windows")
    windows_per_axis = getattr(config, "num_windows", 1)
    patches = embeddings.patch_embeddings.projection(pixel_values)
    positions = embeddings.position_embeddings  # [1, 1 + grid_size ** 2, C], class token first
    grid_size = isqrt(positions.shape[1] - 1)
    position_grid = positions[:, 1:].reshape(1, grid_size, grid_size, -1).permute(0, 3, 1, 2)
    tokens = to_channels_last(patches)
    # "resized_table" interpolates the position embeddings to each image's patch grid.
    tokens = tokens + call_token_op("resized_table", position_grid, patches, antialias=is_windowed)
    class_token = (embeddings.cls_token + positions[:, :1]).reshape(-1)
    windows = call_token_op("to_windows", tokens, class_token, count=windows_per_axis)
    hidden_states = [embeddings.dropout(windows)]
    for layer in backbone.encoder.layer:
        groups = 1 if getattr(layer, "global_attention", True) else windows_per_axis**2
        hidden_states.append(layer(hidden_states[-1], None, groups=groups))
    features = []
    for stage, state in zip(backbone.stage_names, hidden_states, strict=True):
        if stage in backbone.out_features:
            state = backbone.layernorm(state) if config.apply_layernorm else state
            tokens = call_token_op("from_windows", state, patches, count=windows_per_axis)
            features.append(to_channels_first(tokens))
    return sys.modules["transformers.modeling_outputs"].BackboneOutput(feature_maps=tuple(features))


@register_transformers_adapter("Dinov2Layer.window_unpartition_before_attention", rf_detr="RfDetr")
@register_transformers_adapter("Dinov2Layer.window_partition_after_attention", rf_detr="RfDetr")
def _skip_window_partition(*args: object) -> object:
    """Return the tokens unchanged: attention's `groups` selects windowed or global attention."""
    return args[-1]
