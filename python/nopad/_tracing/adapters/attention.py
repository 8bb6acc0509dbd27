"""Adapters (ragged replacements of `forward`) for the attention layers of Hugging Face detectors.

An adapter may serve several classes with the same attributes. Its type annotation names only one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nopad._batches.functions import call_token_op, to_channels_first, to_channels_last
from nopad._tracing.adapters.registry import check_not_replaced, register_transformers_adapter

if TYPE_CHECKING:
    from transformers.models.d_fine import modeling_d_fine as d_fine
    from transformers.models.detr.modeling_detr import DetrCrossAttention
    from transformers.models.rf_detr.modeling_rf_detr import RfDetrAttention
    from transformers.models.table_transformer import modeling_table_transformer as table

# {package in transformers.models: prefix of its class names}
_RT_DETR_MODELS = {"rt_detr": "RTDetr", "rt_detr_v2": "RTDetrV2", "d_fine": "DFine"}
_DEFORMABLE_MODELS = {"deformable_detr": "DeformableDetr", **_RT_DETR_MODELS}


def _add_positions(states: Tensor, positions: Tensor | None) -> Tensor:
    return states if positions is None else states + positions


def _attend(
    layer: "d_fine.DFineSelfAttention",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    groups: int = 1,
) -> tuple[Tensor, None]:
    check_not_replaced(layer, "transformers", "eager_attention_forward")
    inputs = (layer.q_proj(query), layer.k_proj(key), layer.v_proj(value), mask)
    heads, dropout = inputs[0].shape[-1] // layer.head_dim, layer.attention_dropout * layer.training
    attended = call_token_op(
        "attention", *inputs, heads=heads, scale=layer.scaling, groups=groups, dropout=dropout
    )
    return layer.o_proj(attended), None


@register_transformers_adapter("SelfAttention.forward", detr="Detr", **_DEFORMABLE_MODELS)
@register_transformers_adapter("Attention.forward", dinov2="Dinov2", rf_detr="RfDetrDinov2")
def _forward_self_attention(
    layer: "d_fine.DFineSelfAttention",
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_embeddings: Tensor | None = None,
    groups: int = 1,
) -> tuple[Tensor, None]:
    query = _add_positions(hidden_states, position_embeddings)
    return _attend(layer, query, query, hidden_states, attention_mask, groups)


@register_transformers_adapter("Attention.forward", rf_detr="RfDetr")
def _forward_group_attention(
    layer: "RfDetrAttention", hidden_states: Tensor, position_embeddings: Tensor | None = None
) -> object:
    # In training, Group DETR splits the queries into groups that do not attend to each other.
    groups = layer.config.group_detr if layer.training else 1
    return _forward_self_attention(layer, hidden_states, None, position_embeddings, groups)


@register_transformers_adapter("CrossAttention.forward", detr="Detr")
def _forward_cross_attention(
    layer: "DetrCrossAttention",
    hidden_states: Tensor,
    key_value_states: Tensor,
    attention_mask: None,
    position_embeddings: Tensor,
    encoder_position_embeddings: Tensor | None,
) -> tuple[Tensor, None]:
    query = _add_positions(hidden_states, position_embeddings)
    key = _add_positions(key_value_states, encoder_position_embeddings)
    return _attend(layer, query, key, key_value_states)


@register_transformers_adapter("Attention.forward", table_transformer="TableTransformer")
def _forward_table_transformer_attention(
    layer: "table.TableTransformerAttention",
    hidden_states: Tensor,
    attention_mask: None = None,
    object_queries: Tensor | None = None,
    key_value_states: Tensor | None = None,
    spatial_position_embeddings: Tensor | None = None,
    output_attentions: bool = False,
) -> tuple[Tensor, None]:
    query = _add_positions(hidden_states, object_queries)
    key, value = query, hidden_states
    if key_value_states is not None:
        key, value = _add_positions(key_value_states, spatial_position_embeddings), key_value_states
    inputs = (layer.q_proj(query), layer.k_proj(key), layer.v_proj(value))
    dropout = layer.dropout * layer.training
    attended = call_token_op(
        "attention", *inputs, heads=layer.num_heads, scale=layer.scaling, dropout=dropout
    )
    return layer.out_proj(attended), None


@register_transformers_adapter(
    "MultiscaleDeformableAttention.forward", rf_detr="RfDetr", **_DEFORMABLE_MODELS
)
def _forward_deformable_attention(
    layer: "d_fine.DFineMultiscaleDeformableAttention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    reference_points: Tensor,
    spatial_shapes: Sequence[Tensor],  # nopad passes the feature maps, not their shapes.
    position_embeddings: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    for module in (layer, getattr(layer, "attn", layer)):
        check_not_replaced(module, "transformers", "multi_scale_deformable_attention_v2")
    query = _add_positions(hidden_states, position_embeddings)
    has_projections = hasattr(layer, "value_proj")  # D-FINE's layer has none.
    point_counts = getattr(layer, "num_points_list", None) or [layer.n_points] * layer.n_levels
    point_scales = getattr(layer, "n_points_scale", getattr(layer, "num_points_scale", None))
    if point_scales is None:
        weight = layer.sampling_offsets.weight
        point_scales = weight.new_full((sum(point_counts),), 1 / layer.n_points)
    attended = call_token_op(
        "deformable_attention",
        layer.value_proj(encoder_hidden_states) if has_projections else encoder_hidden_states,
        reference_points,
        layer.sampling_offsets(query),
        layer.attention_weights(query),
        point_scales,
        *spatial_shapes,
        heads=layer.n_heads,
        points=point_counts,
        scale=getattr(layer, "offset_scale", 0.5),
        is_discrete=getattr(layer, "method", getattr(layer, "decoder_method", "")) == "discrete",
    )
    return layer.output_proj(attended) if has_projections else attended, None


@register_transformers_adapter("AIFILayer.forward", **_RT_DETR_MODELS)
def _forward_aifi_encoder(
    encoder: "d_fine.DFineAIFILayer", hidden_states: Tensor, **_: object
) -> object:
    embedding, tokens, positions = encoder.position_embedding, to_channels_last(hidden_states), None
    check_not_replaced(embedding, "transformers", "build_2d_sinusoidal_position_embedding")
    if encoder.training or encoder.eval_size is None:
        attributes = {"features": embedding.embed_dim // 2, "temperature": embedding.temperature}
        positions = call_token_op("sine_positions", hidden_states, **attributes)
    for layer in encoder.layers:
        tokens = layer(tokens, attention_mask=None, spatial_position_embeddings=positions)
    return to_channels_first(tokens)


@register_transformers_adapter("LQE.forward", d_fine="DFine")
def _forward_quality_estimator(
    layer: "d_fine.DFineLQE", scores: Tensor, pred_corners: Tensor
) -> object:
    """Add D-FINE's localization quality estimate, from each edge's top-k bins, to `scores`."""
    probabilities = call_token_op("channel_softmax", pred_corners, groups=4)
    top_k = call_token_op("channel_topk", probabilities, groups=4, count=layer.top_prob_values)
    statistics = [x for edge in top_k.chunk(4, -1) for x in (edge, edge.mean(-1, keepdim=True))]
    return scores + layer.reg_conf(torch.cat(statistics, -1))
