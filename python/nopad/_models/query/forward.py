"""Helpers that run the layers of `source`, a transformers model, on unpadded token sequences.

In `call_token_op`, "join_tokens" concatenates each image's tokens, "best_tokens" is a per-image
top-k, and "cell_boxes" returns one anchor for each feature map cell, as "boxes" (cxcywh) or as
"logits" (their inverse sigmoid), depending on `form`.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor, nn

from nopad._batches.dispatch import TorchFunction
from nopad._batches.functions import call_token_op
from nopad._batches.image_batch import ImageBatch
from nopad._batches.tensor_like import ChannelsLastBatch
from nopad._tracing.runner import GraphRunner

Tokens = ChannelsLastBatch  # [N, tokens, 1, C], where the token count may differ between images


@dataclass
class ForwardContext:
    """The inputs of a forward pass other than the pixels. Both fields are None during tracing."""

    labels: list[dict[str, Tensor]] | None = None
    runner: GraphRunner | None = None

    def run_backbone(self, source: nn.Module, name: str, pixels: ImageBatch) -> list[ImageBatch]:
        module = source.get_submodule(name)
        output = self.runner(name, module, pixels) if self.runner else module(pixels)
        return list(output["feature_maps"] if isinstance(output, dict) else output)


@dataclass
class Outputs:
    logits: Tokens
    boxes: Tokens
    # In training, these are the arguments of transformers' loss function that follow the config.
    loss_args: tuple[Tensor, ...] = ()
    loss_kwargs: dict[str, object] = field(default_factory=dict)
    denoising_count: int = 0  # Denoising queries precede the object queries.


def get_modeling_module(source: nn.Module) -> ModuleType:
    """Return the Python module of transformers that defines the class of `source`."""
    names = (cls.__module__ for cls in type(source).__mro__)
    return sys.modules[next(name for name in names if name.startswith("transformers."))]


def to_dense(queries: Tokens) -> Tensor:
    """Return [N, queries, C], promoted to at least float32."""
    values: Tensor = queries.values.unflatten(0, (len(queries.sizes), -1))
    return values.to(torch.promote_types(values.dtype, torch.float32))


def from_dense(values: Tensor) -> Tokens:
    return Tokens(values.flatten(0, 1), ((values.shape[1], 1),) * len(values))


def stack_layers(layer_outputs: Sequence[Tokens], dim: int = 0) -> Tensor:
    return torch.stack([to_dense(queries) for queries in layer_outputs], dim)


def concat_channels(*tokens: Tokens) -> Tokens:
    concat: TorchFunction = torch.cat  # torch's type stub accepts only tensors.
    result: Tokens = concat(list(tokens), -1)
    return result


def make_anchors(levels: Sequence[ImageBatch], form: str) -> tuple[Tokens, Tokens]:
    """Return an anchor box for each token, and a validity mask that is 0 near the image border."""
    per_level = (
        call_token_op("cell_boxes", level, form=form, size=0.05 * 2**index)
        for index, level in enumerate(levels)
    )
    anchors, is_valid = call_token_op("join_tokens", *per_level).split([4, 1], -1)
    return anchors, is_valid


def select_topk(states: Tokens, boxes: Tokens, scores: Tokens, k: int) -> tuple[Tokens, Tokens]:
    """Return the hidden states and boxes of the `k` highest-scoring tokens of each image."""
    selected = call_token_op("best_tokens", concat_channels(states, boxes), scores, count=k)
    states, boxes = selected.split([states.shape[-1], 4], -1)
    return states, boxes
