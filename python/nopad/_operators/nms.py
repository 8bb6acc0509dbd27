"""Non-maximum suppression. Kept boxes are sorted by descending score, then ascending index."""

import torch
from torch import Tensor

from nopad._batches.box_batch import BoxBatch


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices of the boxes that greedy NMS keeps at `iou_threshold`."""
    keep, counts = torch.ops.nopad.nms(boxes, scores, [0, len(boxes)], iou_threshold)
    return _split_by_image(keep, counts)[0]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Apply `nms` separately to each group of boxes with equal `idxs`."""
    keep, counts = torch.ops.nopad.nms(boxes, scores, [0, len(boxes)], iou_threshold, idxs)
    return _split_by_image(keep, counts)[0]


def segmented_nms(
    boxes: BoxBatch,
    scores: Tensor,
    iou_threshold: float,
    *,
    idxs: Tensor | None = None,
    limit: int | None = None,
) -> list[Tensor]:
    """Apply `batched_nms` per image. Return up to `limit` indices into `boxes.values` for each."""
    keep, counts = torch.ops.nopad.nms(
        boxes.values, scores, boxes.offsets, iou_threshold, idxs, limit=limit
    )
    return _split_by_image(keep, counts)


def _split_by_image(keep: Tensor, counts: Tensor) -> list[Tensor]:
    lengths = counts.tolist()
    return list(keep.narrow(0, 0, sum(lengths)).split_with_sizes(lengths))
