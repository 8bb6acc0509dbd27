"""The unpadded forward passes of DETR, Table Transformer and Deformable DETR."""

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F

from nopad._batches.functions import call_token_op, to_channels_last
from nopad._batches.image_batch import ImageBatch
from nopad._models.query import forward
from nopad._models.query.forward import ForwardContext, Outputs, Tokens, stack_layers

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _embed_positions(
    layer: Any, axis_channels: int, features: ImageBatch, first_coordinate: float
) -> Any:
    """Compute `layer`'s sine position embedding, with `axis_channels` channels for x and for y."""
    attributes = {
        "first": first_coordinate,
        "features": axis_channels,
        "temperature": layer.temperature,
    }
    return call_token_op("sine_positions", features, scale=layer.scale, **attributes)


def run_detr(source: "PreTrainedModel", pixels: ImageBatch, context: ForwardContext) -> Outputs:
    model, embedding = source.model, source.model.position_embedding
    levels = context.run_backbone(source, "model.backbone.model", pixels)
    features = model.input_projection(levels[-1])
    positions = _embed_positions(embedding, embedding.num_position_features, features, 1)
    memory = F.dropout(to_channels_last(features), model.encoder.dropout, model.encoder.training)
    for layer in model.encoder.layers:
        memory = layer(memory, None, spatial_position_embeddings=positions)
    return _run_decoder(source, features, memory, positions, context)


def run_table_transformer(
    source: "PreTrainedModel", pixels: ImageBatch, context: ForwardContext
) -> Outputs:
    """Run Table Transformer, which is a pre-norm DETR."""
    model, embedding = source.model, source.model.backbone.position_embedding
    levels = context.run_backbone(source, "model.backbone.conv_encoder.model", pixels)
    features = model.input_projection(levels[-1])
    positions = _embed_positions(embedding, embedding.embedding_dim, features, 1)
    memory = F.dropout(to_channels_last(features), model.encoder.dropout, model.encoder.training)
    for layer in model.encoder.layers:
        (memory,) = layer(memory, None, object_queries=positions)
    return _run_decoder(source, features, model.encoder.layernorm(memory), positions, context)


def _run_decoder(
    source: "PreTrainedModel",
    features: ImageBatch,
    memory: object,
    positions: Tokens,
    context: ForwardContext,
) -> Outputs:
    model, decoder = source.model, source.model.decoder
    query_pos = call_token_op("repeat_tokens", model.query_position_embeddings.weight, features)
    states, layer_states = query_pos.detach() * 0, []
    for layer in decoder.layers:
        states = layer(states, None, positions, query_pos, memory)
        states = states[0] if isinstance(states, tuple) else states
        if source.config.auxiliary_loss:
            states = decoder.layernorm(states)
            layer_states.append(states)

    def run_heads(states: Tokens) -> tuple[Tokens, Tokens]:
        return source.class_labels_classifier(states), source.bbox_predictor(states).sigmoid()

    outputs = Outputs(*run_heads(decoder.layernorm(states)))
    if context.labels is not None:
        outputs.loss_args = tuple(
            map(stack_layers, zip(*map(run_heads, layer_states), strict=True))
        )
    return outputs


def run_deformable_detr(
    source: "PreTrainedModel", pixels: ImageBatch, context: ForwardContext
) -> Outputs:
    model, decoder = source.model, source.model.decoder
    features = context.run_backbone(source, "model.backbone.model", pixels)
    levels = [project(level) for project, level in zip(model.input_proj, features, strict=False)]
    for project in model.input_proj[len(features) :]:  # Each extra level downsamples the last one.
        levels.append(project(features[-1] if len(levels) == len(features) else levels[-1]))
    memory = _run_deformable_encoder(model, levels)
    if source.config.two_stage:
        query_pos, states, reference_points = _propose_queries(source, memory, levels)
    else:
        queries = call_token_op("repeat_tokens", model.query_position_embeddings.weight, memory)
        query_pos, states = queries.chunk(2, -1)
        reference_points = model.reference_points(query_pos).sigmoid()

    def apply_deltas(reference_points: Tokens, deltas: Tokens) -> Any:
        logits = forward.get_modeling_module(source).inverse_sigmoid(reference_points)
        if logits.shape[-1] == 4:
            return (deltas + logits).sigmoid()
        centers, sizes = deltas.chunk(2, -1)
        return forward.concat_channels(centers + logits, sizes).sigmoid()

    logits, boxes = [], []
    for index, layer in enumerate(decoder.layers):
        states = layer(states, query_pos, reference_points, levels, None, None, memory, None)
        if context.labels is not None or index == len(decoder.layers) - 1:
            logits.append(source.class_embed[index](states))
            boxes.append(apply_deltas(reference_points, source.bbox_embed[index](states)))
        if decoder.bbox_embed is not None:
            reference_points = apply_deltas(
                reference_points, decoder.bbox_embed[index](states)
            ).detach()
    loss_args = () if context.labels is None else (stack_layers(logits), stack_layers(boxes))
    return Outputs(logits[-1], boxes[-1], loss_args)


def _run_deformable_encoder(model: "PreTrainedModel", levels: list[ImageBatch]) -> Any:
    embedding, encoder = model.position_embedding, model.encoder
    level_positions = (
        _embed_positions(embedding, embedding.num_position_features, level, 0.5)
        + model.level_embed[index]
        for index, level in enumerate(levels)
    )
    positions = call_token_op("join_tokens", *level_positions)
    level_centers = (call_token_op("cell_boxes", level, form="centres") for level in levels)
    centers = call_token_op("join_tokens", *level_centers)
    memory = F.dropout(call_token_op("join_tokens", *levels), encoder.dropout, encoder.training)
    for layer in encoder.layers:
        memory = layer(memory, None, positions, centers, levels)
    return memory


def _propose_queries(
    source: "PreTrainedModel", memory: Tokens, levels: list[ImageBatch]
) -> tuple[Tokens, Tokens, Tokens]:
    """Return the position embeddings, hidden states and reference boxes of the first stage."""
    model, config = source.model, source.config
    anchors, is_valid = forward.make_anchors(levels, "logits")
    encoded = model.enc_output_norm(model.enc_output(memory * is_valid))
    scores = model.decoder.class_embed[-1](encoded)
    if scores.shape[-1] > 1:  # Only class 0 ranks the proposals.
        scores, _ = scores.split([1, scores.shape[-1] - 1], -1)
    encoded, anchors = forward.select_topk(encoded, anchors, scores, config.two_stage_num_proposals)
    reference_points = (model.decoder.bbox_embed[-1](encoded) + anchors).detach().sigmoid()
    embedding = call_token_op(
        "sine_embedding",
        reference_points,
        features=config.d_model // 2,
        temperature=1e4,
        in_float32=True,
    )
    query_pos, states = model.pos_trans_norm(model.pos_trans(embedding)).chunk(2, -1)
    return query_pos, states, reference_points
