"""The forward pass of RF-DETR, and a fix for its window partition in transformers."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nopad._batches.functions import call_token_op, to_channels_last
from nopad._batches.image_batch import ImageBatch
from nopad._models.query import forward
from nopad._models.query.forward import ForwardContext, Outputs, Tokens, concat_channels, to_dense

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_INVALID_ANCHOR_PENALTY = 1e4  # Ranks an invalid anchor below all valid ones.


def run_rf_detr(source: "PreTrainedModel", pixels: ImageBatch, context: ForwardContext) -> Outputs:
    model, decoder = source.model, source.model.decoder
    levels = context.run_backbone(source, "model.backbone.backbone", pixels)
    features = model.backbone.projector(levels)
    memory = to_channels_last(features)
    anchors, is_valid = forward.make_anchors([features], "boxes")
    masked_memory = call_token_op("join_tokens", features) * is_valid
    group_states, group_boxes = [], []
    for group in range(model.group_detr if model.training else 1):
        encoded = model.enc_output_norm[group](model.enc_output[group](masked_memory))
        scores = model.enc_out_class_embed[group](encoded).amax(-1, keepdim=True)
        scores = scores + (is_valid - 1) * _INVALID_ANCHOR_PENALTY
        encoded, top_anchors = forward.select_topk(encoded, anchors, scores, model.num_queries)
        group_states.append(encoded)
        group_boxes.append(_apply_deltas(top_anchors, model.enc_out_bbox_embed[group](encoded)))
    proposals = call_token_op("join_tokens", *group_boxes)
    query_count = len(group_boxes) * model.num_queries
    states, deltas = (
        call_token_op("repeat_tokens", embedding.weight[:query_count], features)
        for embedding in (model.query_feat, model.reference_point_embed)
    )
    reference_boxes = _apply_deltas(proposals.detach(), deltas)
    x, y, sizes = reference_boxes.split([1, 1, 2], -1)
    attributes = {"features": source.config.d_model // 2, "temperature": 1e4}
    sinusoids = call_token_op("sine_embedding", concat_channels(y, x, sizes), **attributes)
    query_pos, layer_states = decoder.ref_point_head(sinusoids), []
    for layer in decoder.layers:
        states = layer(states, query_pos, reference_boxes, [features], encoder_hidden_states=memory)
        layer_states.append(states)

    def run_heads(states: Tokens) -> tuple[Tokens, Tokens]:
        states = decoder.layernorm(states)
        return source.class_embed(states), _apply_deltas(reference_boxes, source.bbox_embed(states))

    outputs = Outputs(*run_heads(states))
    if context.labels is not None:
        heads = zip(model.enc_out_class_embed, group_states, strict=False)
        group_logits = [head(encoded) for head, encoded in heads]
        auxiliary = list(map(run_heads, layer_states[:-1])) if source.config.auxiliary_loss else []
        predictions = zip(*auxiliary, (outputs.logits, outputs.boxes), strict=True)
        logits, boxes = map(forward.stack_layers, predictions)
        proposal_logits = call_token_op("join_tokens", *group_logits)
        outputs.loss_args = (logits, boxes, to_dense(proposal_logits), to_dense(proposals))
    return outputs


def _apply_deltas(boxes: Tokens, deltas: Tokens) -> Tokens:
    (centers, sizes), (shifts, log_scales) = boxes.chunk(2, -1), deltas.chunk(2, -1)
    return concat_channels(shifts * sizes + centers, log_scales.exp() * sizes)


def fix_window_partition(source: "PreTrainedModel") -> bool:
    """Patch `source` if its window partition swaps height and width, and return whether it did.

    The bug scrambles every image that is not square. The patched model matches nopad's results.
    """
    backbone = source.model.backbone.backbone
    embeddings, windows_per_axis = backbone.embeddings, backbone.config.num_windows
    height = windows_per_axis * embeddings.patch_size
    indices = torch.arange(1 + 2 * windows_per_axis**2, device="cpu").view(1, -1, 1)
    windows = embeddings.window_partition(indices, height, 2 * height)[:, 1:]
    restored = backbone.window_unpartition(windows, height, 2 * height)
    if torch.equal(restored.flatten(), indices.flatten()[1:]):
        return False
    vars(embeddings)["window_partition"] = partial(_partition_transposed, embeddings)
    return True


def _partition_transposed(
    embeddings: "PreTrainedModel", states: Tensor, height: int, width: int
) -> object:
    return type(embeddings).window_partition(embeddings, states, width, height)
