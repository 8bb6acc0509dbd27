"""Resizes the class layers of a transformers model for a new list of classes."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nopad._models.head_reset import PRIOR_BIAS, LabelMap, remap_outputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CLASS_LAYERS = re.compile("class_embed|class_labels_classifier|enc_score_head")


def reset_class_layers(
    source: "PreTrainedModel", names: Sequence[str], old_labels: LabelMap
) -> None:
    config = source.config
    remapped: dict[Tensor, nn.Linear] = {}  # Keyed by the old weight, because layers may be tied.
    for name, layer in source.named_modules():
        if not isinstance(layer, nn.Linear | nn.Embedding) or not _CLASS_LAYERS.search(name):
            continue
        # A special label is the "no object" class, or the padding index of the denoising embedding.
        special_labels = list(range(config.num_labels, len(layer.weight)))
        source_rows, weight = [*old_labels, *special_labels], layer.weight
        if getattr(config, "two_stage", False) and name.endswith(f"embed.{config.decoder_layers}"):
            source_rows[0] = 0  # This row ranks the proposals, and no loss would train a new one.
        if isinstance(layer, nn.Embedding):
            vectors = [
                torch.randn_like(weight[0]) * weight.std() if row is None else weight[row]
                for row in source_rows
            ]
            layer.weight = nn.Parameter(torch.stack(vectors).detach())
            layer.num_embeddings, layer.padding_idx = len(source_rows), len(source_rows) - 1
        elif tied := remapped.get(weight):
            layer.weight, layer.bias, layer.out_features = tied.weight, tied.bias, len(source_rows)
        else:
            remap_outputs(layer, source_rows, std=0.01, bias=0 if special_labels else PRIOR_BIAS)
            remapped[weight] = layer
    config.id2label = dict(enumerate(names))
    config.label2id = {name: label for label, name in enumerate(names)}
