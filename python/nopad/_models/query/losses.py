"""Calls transformers' matcher and losses."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchvision.ops import box_convert

from nopad import _C
from nopad._models.query.forward import Outputs, to_dense
from nopad._models.query.host_tensor import HostTensor
from nopad._models.targets import split_by_image

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LOSS_WEIGHT_KEYS = {
    "loss_ce": "class_loss_coefficient",
    "loss_bbox": "bbox_loss_coefficient",
    "loss_giou": "giou_loss_coefficient",
}


def make_labels(
    gt: _C.Targets, images: _C.PreparedImages, source: "PreTrainedModel"
) -> list[dict[str, Tensor]]:
    """Return labels in the format of transformers' processors, with normalized cxcywh boxes."""
    if gt.max_label >= (class_count := source.config.num_labels):
        raise ValueError(f"target labels must be in [0, {class_count - 1}], got {gt.max_label}")
    device = gt.boxes.device
    sizes = torch.tensor([(w, h, w, h) for h, w in images.resized], dtype=gt.boxes.dtype)
    normalized = gt.boxes.values / _C.segment_broadcast(sizes.to(device), tuple(gt.boxes.offsets))

    def split(values: Tensor) -> list[Tensor]:
        if device.type != "cuda" or has_custom_loss(source):
            return split_by_image(values, gt.boxes)
        return [HostTensor.wrap(chunk, device) for chunk in split_by_image(values.cpu(), gt.boxes)]

    pairs = zip(split(gt.labels), split(box_convert(normalized, "xyxy", "cxcywh")), strict=True)
    return [{"class_labels": labels, "boxes": boxes} for labels, boxes in pairs]


def has_custom_loss(source: "PreTrainedModel") -> bool:
    return not getattr(source.loss_function, "__module__", "").startswith("transformers.loss.")


def compute_losses(
    source: "PreTrainedModel", outputs: Outputs, labels: list[dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Return each loss term, weighted and summed over the layers. Their sum is the total."""
    logits, boxes = to_dense(outputs.logits), to_dense(outputs.boxes)
    args, kwargs = outputs.loss_args, outputs.loss_kwargs
    is_finite = bool((logits.sum() + boxes.sum()).isfinite())
    if not is_finite:
        # The matcher would raise an error that does not name the cause. The loss function must
        # still be called, because other ranks may wait for its all-reduce.
        logits, boxes, args, kwargs = tree_map_only(
            Tensor, lambda tensor: tensor.nan_to_num(0.5, 0.5, 0.5), (logits, boxes, args, kwargs)
        )
    with torch.autocast(logits.device.type, enabled=False):
        total, terms, _ = source.loss_function(
            logits, labels, logits.device, boxes, source.config, *args, **kwargs
        )
    if has_custom_loss(source):
        losses = {"loss": total}
    else:
        losses, is_weighted = {}, "enc_topk_logits" in kwargs  # True for RT-DETR and D-FINE.
        for key, term in terms.items():
            name = "_".join(key.split("_")[:2])  # This drops the suffix of an auxiliary loss.
            if name.startswith("loss_"):
                weight = 1 if is_weighted else getattr(source.config, _LOSS_WEIGHT_KEYS[name], 1)
                losses[name] = losses.get(name, 0) + term * weight
    return losses if is_finite else {name: loss * torch.nan for name, loss in losses.items()}
