"""Adapters (ragged replacements of `forward`) for torchvision's and timm's Swin Transformer."""

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from nopad._batches.functions import call_token_op, to_channels_last
from nopad._graph import Json
from nopad._tracing.adapters.registry import check_not_replaced, register_adapter

if TYPE_CHECKING:
    from timm.layers import PatchEmbed
    from timm.models.swin_transformer import SwinTransformerBlock, WindowAttention
    from torchvision.models.swin_transformer import PatchMerging, ShiftedWindowAttention

_TORCHVISION = "torchvision.models.swin_transformer."
_TIMM = "timm.models.swin_transformer."


def _attend_in_windows(
    layer: "ShiftedWindowAttention | WindowAttention",
    windows: Tensor,
    features: Tensor,
    **attributes: object,
) -> Tensor:
    """Apply attention to `windows`. The sizes of `features` determine the shift mask."""
    inputs = (*layer.qkv(windows).chunk(3, -1), layer.relative_position_bias_table, features)
    attended = call_token_op("window_attention", *inputs, heads=layer.num_heads, **attributes)
    output: Tensor = layer.proj(attended)
    return output


@register_adapter(_TORCHVISION + "ShiftedWindowAttention.forward")
def _forward_shifted_window_attention(layer: "ShiftedWindowAttention", x: Tensor) -> object:
    check_not_replaced(layer, "torchvision", "shifted_window_attention _get_relative_position_bias")
    window_params = {"window": list(layer.window_size), "shift": list(layer.shift_size)}
    scale = (x.shape[-1] // layer.num_heads) ** -0.5
    dropout = layer.attention_dropout * layer.training
    windows = call_token_op("to_windows", x, **window_params)
    windows = _attend_in_windows(layer, windows, x, **window_params, scale=scale, dropout=dropout)
    windows = F.dropout(windows, layer.dropout, layer.training)
    return call_token_op("from_windows", windows, x, **window_params)


@register_adapter(_TORCHVISION + "PatchMerging.forward", _TIMM + "PatchMerging.forward")
def _forward_patch_merging(layer: "PatchMerging", x: Tensor) -> object:
    library = type(layer).forward.__module__.partition(".")[0]
    check_not_replaced(layer, library, "_patch_merging_pad")
    return layer.reduction(layer.norm(call_token_op("merge_patches", x)))


@register_adapter(_TIMM + "SwinTransformerBlock.forward")
def _forward_swin_block(block: "SwinTransformerBlock", x: Tensor) -> object:
    """Compute the shift mask from each image's size, as `strict_img_size=False` does."""
    check_not_replaced(block, "timm", "window_partition window_reverse")
    window_params: Json = {"window": list(block.window_size), "shift": list(block.shift_size)}
    window_params["rolls_first"] = True  # timm shifts before padding, and torchvision after.
    windows = call_token_op("to_windows", block.norm1(x), **window_params)
    windows = block.attn(windows, mask=(x, window_params))
    x = x + block.drop_path1(call_token_op("from_windows", windows, x, **window_params))
    return x + block.drop_path2(block.mlp(block.norm2(x)))


@register_adapter(_TIMM + "WindowAttention.forward")
def _forward_window_attention(
    layer: "WindowAttention", x: Tensor, mask: tuple[Tensor, Json]
) -> object:
    check_not_replaced(layer, "timm")
    features, window_params = mask  # `_forward_swin_block` passes these in place of a mask tensor.
    dropout = layer.attn_drop.p * layer.training
    output = _attend_in_windows(
        layer, x, features, **window_params, scale=layer.scale, dropout=dropout
    )
    return layer.proj_drop(output)


@register_adapter("timm.layers.patch_embed.PatchEmbed.forward")
def _forward_patch_embed(layer: "PatchEmbed", x: Tensor) -> object:
    if layer.flatten or layer.output_fmt not in ("NCHW", "NHWC"):
        raise NotImplementedError("timm's ViTs have no adapter: use transformers' Dinov2Backbone")
    if layer.dynamic_img_pad:
        x = F.pad(x, (0, layer.patch_size[1] - 1, 0, layer.patch_size[0] - 1))
    x = layer.proj(x)
    return layer.norm(x if layer.output_fmt == "NCHW" else to_channels_last(x))
