"""The forward pass of RT-DETR v1 and v2, and of D-FINE, which differs in its decoder."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nopad._batches.functions import call_token_op
from nopad._batches.image_batch import ImageBatch
from nopad._models.query import forward
from nopad._models.query.forward import ForwardContext, Outputs, Tokens, stack_layers, to_dense

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The logits and boxes of each decoder layer, and other per-layer loss arguments by name.
_DecoderOutputs = tuple[list[Tokens], list[Tokens], dict[str, list[Tokens]]]


@dataclass
class _EncoderOutput:
    tokens: Tokens
    levels: list[ImageBatch]
    attention_mask: Tensor | None = None  # Isolates the groups of denoising queries.

    def run_layer(self, layer: nn.Module, states: Tokens, query_pos: Tokens, boxes: Tokens) -> Any:
        kwargs = {"spatial_shapes": self.levels, "encoder_attention_mask": self.attention_mask}
        return layer(states, query_pos, boxes, encoder_hidden_states=self.tokens, **kwargs)


def run_rt_detr(source: "PreTrainedModel", pixels: ImageBatch, context: ForwardContext) -> Outputs:
    model, config = source.model, source.config
    features = context.run_backbone(source, "model.backbone.model", pixels)
    features = [project(x) for project, x in zip(model.encoder_input_proj, features, strict=True)]
    features = model.encoder(features, return_dict=True).last_hidden_state
    levels = [
        project(features[min(index, len(features) - 1)])
        for index, project in enumerate(model.decoder_input_proj)
    ]
    memory = _EncoderOutput(call_token_op("join_tokens", *levels), levels)
    anchors, is_valid = forward.make_anchors(levels, "logits")
    encoded = model.enc_output(memory.tokens * is_valid)
    scores = model.enc_score_head(encoded).amax(-1, keepdim=True)
    top_states, anchors = forward.select_topk(encoded, anchors, scores, config.num_queries)
    proposals = model.enc_bbox_head(top_states) + anchors
    states, reference, denoising_meta = top_states.detach(), proposals.detach(), None
    if context.labels is not None and source.training and config.num_denoising > 0:
        device = pixels.device  # The labels, and therefore the noise, may be on the host.
        modeling = forward.get_modeling_module(source)
        noisy_states, noisy_boxes, mask, denoising_meta = (
            modeling.get_contrastive_denoising_training_group(
                context.labels,
                config.num_labels,
                config.num_queries,
                lambda labels: model.denoising_class_embed(labels.to(device, non_blocking=True)),
                config.num_denoising,
                config.label_noise_ratio,
                config.box_noise_scale,
            )
        )
        if denoising_meta:
            noisy_boxes = noisy_boxes.to(device, non_blocking=True)
            memory.attention_mask = mask.to(device, non_blocking=True)
            states = forward.from_dense(torch.cat([noisy_states, to_dense(states)], 1))
            reference = forward.from_dense(torch.cat([noisy_boxes, to_dense(reference)], 1))
    run_decoder = _run_d_fine_decoder if hasattr(model.decoder, "integral") else _run_decoder
    logits, boxes, loss_inputs = run_decoder(source, memory, states, reference.sigmoid())
    if context.labels is None:
        return Outputs(logits[-1], boxes[-1])
    loss_kwargs = {
        "enc_topk_logits": to_dense(model.enc_score_head(top_states)),
        "enc_topk_bboxes": to_dense(proposals.sigmoid()),
        "denoising_meta_values": denoising_meta,
        **{name: stack_layers(layer_outputs, 1) for name, layer_outputs in loss_inputs.items()},
    }
    loss_args = stack_layers(logits, 1), stack_layers(boxes, 1)
    denoising_count = denoising_meta["dn_num_split"][0] if denoising_meta else 0
    return Outputs(logits[-1], boxes[-1], loss_args, loss_kwargs, denoising_count)


def _run_decoder(
    source: "PreTrainedModel", memory: _EncoderOutput, states: Tokens, reference: Tokens
) -> _DecoderOutputs:
    decoder, logits, boxes = source.model.decoder, [], []
    for index, layer in enumerate(decoder.layers):
        states = memory.run_layer(layer, states, decoder.query_pos_head(reference), reference)
        reference_logits = forward.get_modeling_module(source).inverse_sigmoid(reference)
        boxes.append((decoder.bbox_embed[index](states) + reference_logits).sigmoid())
        logits.append(decoder.class_embed[index](states))
        reference = boxes[-1].detach()
    return logits, boxes, {}


def _run_d_fine_decoder(
    source: "PreTrainedModel", memory: _EncoderOutput, states: Tokens, reference: Tokens
) -> _DecoderOutputs:
    """Refine, layer by layer, a distribution over each edge's distance from the initial box."""
    decoder, modeling = source.model.decoder, forward.get_modeling_module(source)
    with torch._C.DisableTorchFunction():  # A trace then records the results as constants.
        bins = modeling.weighting_function(decoder.max_num_bins, decoder.up, decoder.reg_scale)
        bin_values, reg_scale = torch.block_diag(*[bins] * 4), decoder.reg_scale.abs()
    logits, boxes, corners_by_layer, previous_states = [], [], [], None
    for index, layer in enumerate(decoder.layers):
        query_pos = decoder.query_pos_head(reference).clamp(-10, 10)
        states = memory.run_layer(layer, states, query_pos, reference)
        is_output_layer = decoder.training or index == decoder.eval_idx
        scores = decoder.class_embed[index](states) if is_output_layer else None
        if previous_states is None:
            box = (decoder.pre_bbox_head(states) + modeling.inverse_sigmoid(reference)).sigmoid()
            initial_box, corners = box.detach(), decoder.bbox_embed[index](states)
            if scores is not None:
                logits.append(scores)
                boxes.append(box)
        else:
            corners = decoder.bbox_embed[index](states + previous_states) + corners
        distances = F.linear(call_token_op("channel_softmax", corners, groups=4), bin_values)
        centers, sizes = initial_box.chunk(2, -1)
        left_top, right_bottom = (
            (edge_distances + reg_scale * 0.5) * (sizes / reg_scale)
            for edge_distances in distances.chunk(2, -1)
        )
        centers = centers + (right_bottom - left_top) / 2
        box = forward.concat_channels(centers, right_bottom + left_top)
        reference, previous_states = box.detach(), states.detach()
        if scores is not None:
            logits.append(decoder.lqe_layers[index](scores, corners))
            boxes.append(box)
            corners_by_layer.append(corners)
    references = [initial_box] * len(corners_by_layer)
    loss_inputs = {"predicted_corners": corners_by_layer, "initial_reference_points": references}
    return logits, boxes, loss_inputs
