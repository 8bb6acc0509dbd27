"""Calls the R-CNN losses that a user has replaced, with torchvision's arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN, roi_heads

from nopad import _C
from nopad._models.override_checks import find_patched_functions, is_unpatched
from nopad._models.rcnn_config import list_optional_heads
from nopad._models.targets import Target, make_resized_targets, resize_masks, split_by_image

_LOSS_FUNCTIONS = {
    "box": "fastrcnn_loss",
    "mask": "maskrcnn_loss project_masks_on_boxes",
    "keypoint": "keypointrcnn_loss keypoints_to_heatmap",
}


def find_replaced_losses(model: FasterRCNN) -> dict[str, list[str]]:
    """Return the names of the replaced loss functions of each head, and of the RPN."""
    names = {
        head: list(find_patched_functions({roi_heads: _LOSS_FUNCTIONS[head]}))
        for head in ("box", *list_optional_heads(model))
    }
    return names | {"rpn": [] if is_unpatched(model.rpn, "compute_loss") else ["rpn.compute_loss"]}


class CustomLosses:
    def __init__(self, model: FasterRCNN, gt: _C.Targets, targets: Sequence[Target]) -> None:
        self._model, self._gt, self._targets = model, gt, targets

    def compute_rpn_losses(self, output: _C.RpnOutput) -> Any:
        rpn, anchors = self._model.rpn, output.anchors.unbind()
        targets = make_resized_targets(self._targets, self._gt)
        labels, matched_boxes = rpn.assign_targets_to_anchors(anchors, targets)
        regression_targets = rpn.box_coder.encode(matched_boxes, anchors)
        return rpn.compute_loss(output.logits[:, None], output.deltas, labels, regression_targets)

    def compute_box_losses(self, logits: Tensor, deltas: Tensor, sample: _C.ProposalSample) -> Any:
        proposals, coder = sample.boxes.unbind(), self._model.roi_heads.box_coder
        # As in torchvision, a background proposal is paired with its image's first box.
        first_gt = [boxes[:1] if len(boxes) else boxes.new_zeros(1, 4) for boxes in self._gt.boxes]
        matched_gt = torch.cat([a.expand_as(b) for a, b in zip(first_gt, proposals, strict=True)])
        matched_gt[sample.positives] = self._gt.boxes.values[sample.matches]
        regression_targets = coder.encode(split_by_image(matched_gt, sample.boxes), proposals)
        labels = split_by_image(sample.labels, sample.boxes)
        return roi_heads.fastrcnn_loss(logits, deltas, labels, regression_targets)

    def compute_mask_loss(
        self, logits: Tensor, sample: _C.ProposalSample, images: _C.PreparedImages
    ) -> Any:
        masks = list(map(resize_masks, self._targets, images.resized))
        labels = split_by_image(self._gt.labels, self._gt.boxes)
        boxes, matches = sample.positive_boxes.unbind(), self._split_matches(sample)
        return roi_heads.maskrcnn_loss(logits.contiguous(), boxes, masks, labels, matches)

    def compute_keypoint_loss(self, logits: Tensor, sample: _C.ProposalSample) -> Any:
        keypoints = split_by_image(self._gt.keypoints, self._gt.boxes)
        boxes, matches = sample.positive_boxes.unbind(), self._split_matches(sample)
        return roi_heads.keypointrcnn_loss(logits.contiguous(), boxes, keypoints, matches)

    def _split_matches(self, sample: _C.ProposalSample) -> list[Tensor]:
        """Return each positive proposal's ground truth box index within its image."""
        matches = split_by_image(sample.matches, sample.positive_boxes)
        offsets = self._gt.boxes.offsets
        return [indices - offset for indices, offset in zip(matches, offsets, strict=False)]
