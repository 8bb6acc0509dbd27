"""Calls the one-stage losses that a user has replaced, with torchvision's arguments."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchvision.models.detection import _utils, fcos, retinanet
from torchvision.ops import box_iou

from nopad import _C
from nopad._batches.head_output import RaggedHeadOutput
from nopad._models.dense_config import get_architecture
from nopad._models.override_checks import (
    call_as_instance_of,
    find_patched_functions,
    find_patched_methods,
    is_unpatched,
)
from nopad._models.shared_config import describe_box_coder
from nopad._models.targets import Target
from nopad._models.torchvision_types import OneStage

_LOSS_FUNCTIONS = {
    "retinanet": {retinanet: "sigmoid_focal_loss _box_loss", _utils: "generalized_box_iou_loss"},
    "fcos": {fcos: "sigmoid_focal_loss generalized_box_iou_loss"},
}

# Padding anchors lie far outside the image, and their logits saturate at "background".
_PAD_ANCHOR = (-1e5 - 8, -1e5 - 8, -1e5, -1e5)
_PAD_LOGIT = -1e4


def find_replaced_losses(model: OneStage) -> list[str]:
    """Return the names of user overrides, which make the losses run in Python instead of C++."""
    architecture = get_architecture(model)
    is_ssd = architecture == "ssd"
    names = list(find_patched_functions(_LOSS_FUNCTIONS.get(architecture, {})))
    if model.loss_override_class or not is_unpatched(model, "compute_loss"):
        names.append("compute_loss")
    for name in ("head", "head.classification_head", "head.regression_head"):
        head = model.head if name == "head" else getattr(model.head, name.partition(".")[2], None)
        if not is_ssd and hasattr(head, "compute_loss") and not is_unpatched(head, "compute_loss"):
            names.append(f"{name}.compute_loss")
    if architecture == "fcos":
        coder = getattr(model.head, "box_coder", model.box_coder)
        is_default = _is_builtin(coder, _utils.BoxLinearCoder) and coder.normalize_by_size
        return names if is_default else [*names, "head.box_coder"]
    matcher = model.proposal_matcher
    is_builtin = _is_builtin(matcher, _utils.SSDMatcher if is_ssd else _utils.Matcher)
    if not is_builtin or matcher.allow_low_quality_matches == is_ssd:
        names.append("proposal_matcher")
    head = getattr(model.head, "regression_head", model.head)
    coder = getattr(head, "box_coder", model.box_coder)
    is_builtin = _is_builtin(coder, _utils.BoxCoder)
    if not is_builtin or describe_box_coder(coder) != describe_box_coder(model.box_coder):
        names.append("head.regression_head.box_coder")
    if getattr(head, "_loss_type", "l1") not in ("l1", "smooth_l1", "giou"):
        names.append("head.regression_head._loss_type")
    return names


def _is_builtin(instance: object, cls: type) -> bool:
    return type(instance) is cls and not any(find_patched_methods(instance, cls))


def compute_custom_losses(
    model: OneStage,
    targets: Sequence[Target],
    head_outputs: Mapping[str, RaggedHeadOutput],
    dense_output: _C.DenseOutput,
) -> dict[str, Tensor]:
    """Pad every image to the same anchor count, as torchvision expects, and call `compute_loss`."""
    architecture, level_count = get_architecture(model), len(head_outputs["cls_logits"].levels)
    anchor_chunks = dense_output.anchors.values.tensor_split(dense_output.level_offsets[1:-1])
    anchors_by_level = [anchor_chunks[level::level_count] for level in range(level_count)]
    anchors = list(_pad_levels(anchors_by_level, anchor_chunks[0].new_tensor(_PAD_ANCHOR)))
    padded: dict[str, object] = dict(head_outputs)
    for key, output in head_outputs.items():
        if not isinstance(output, RaggedHeadOutput):
            continue  # A custom head may return other values for its loss.
        row_length, fill_value = output.values_per_anchor, _PAD_LOGIT if key == "cls_logits" else 0
        pad_row = output.levels[0].new_full((row_length,), fill_value)
        if key == "cls_logits" and architecture == "ssd":
            pad_row[0] = 0  # SSD has a background class.
        levels = [level.values.tensor_split(level.offsets[1:-1]) for level in output.levels]
        padded[key] = _pad_levels(
            [[x.reshape(-1, row_length) for x in level] for level in levels], pad_row
        )
    args: list[object] = [list(targets), padded, anchors]
    if architecture == "fcos":
        args.append([max(map(len, level)) for level in anchors_by_level])
    elif architecture == "ssd":
        pairs = zip(targets, anchors, strict=True)
        args.append([_match_anchors(model, target["boxes"], boxes) for target, boxes in pairs])
    if model.loss_override_class and "compute_loss" not in vars(model):
        return dict(call_as_instance_of(model.loss_override_class, "compute_loss", model, *args))
    return dict(model.compute_loss(*args))


def _pad_levels(levels: Sequence[Sequence[Tensor]], pad_row: Tensor) -> Tensor:
    """Return [N, anchors, K] by padding each `levels[level][image]` with `pad_row`."""
    padded_levels = []
    for level in levels:
        max_length = max(map(len, level))
        padded = [torch.cat([rows, pad_row.expand(max_length - len(rows), -1)]) for rows in level]
        padded_levels.append(torch.stack(padded))
    return torch.cat(padded_levels, 1)


def _match_anchors(model: OneStage, gt_boxes: Tensor, anchors: Tensor) -> Tensor:
    if not len(gt_boxes):
        return torch.full((len(anchors),), -1, device=anchors.device)
    return torch.as_tensor(model.proposal_matcher(box_iou(gt_boxes, anchors)))
