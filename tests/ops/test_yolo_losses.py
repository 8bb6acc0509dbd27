"""The YOLO target assignment and losses, compared with a per-image PyTorch reference."""

import json
from math import ceil
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss

from nopad import _C, ImageBatch
from nopad._models.targets import pack_targets
from roi_inputs import make_random_batch, seeds

pytestmark = pytest.mark.kernels

STRIDES = (8, 16)
CLASS_COUNT = 3
DFL_BIN_COUNT = 6
SIZE_DIVISIBLE = 16
ANCHOR_SIZES = [[(10, 13), (30, 16)], [(30, 61), (62, 45)]]


class HeadSpec(NamedTuple):
    encoding: str  # How the head encodes a box relative to its grid cell.
    box_channels: int  # per anchor
    anchor_count: int
    has_nms: bool


HEAD_SPECS = {
    "yolov8": HeadSpec("distances", box_channels=4 * DFL_BIN_COUNT, anchor_count=1, has_nms=True),
    "yolo26": HeadSpec("distances", box_channels=4, anchor_count=1, has_nms=False),
    "yolov5": HeadSpec("anchors", box_channels=4, anchor_count=2, has_nms=True),
    "yolox": HeadSpec("offsets", box_channels=4, anchor_count=1, has_nms=True),
}


def make_config(head):
    anchor_sizes = ANCHOR_SIZES if head.encoding == "anchors" else [[(0, 0)]] * 2
    config = {
        "transform": {
            "min_sizes": [64],
            "max_size": 64,
            "fixed_size": [],
            "resize_in_training": False,
            "mean": [0] * 3,
            "std": [1] * 3,
            "size_divisible": SIZE_DIVISIBLE,
            "is_centred": head.encoding != "offsets",
        },
        "levels": [
            {"name": "", "stride": [stride] * 2, "anchors": [[0, 0, *size] for size in sizes]}
            for stride, sizes in zip(STRIDES, anchor_sizes, strict=True)
        ],
        "head": {
            "score_threshold": 0.25,
            "nms_threshold": 0.5,
            "detections_per_image": 9,
            "has_nms": head.has_nms,
            "is_agnostic": False,
            "squashes_angle": False,  # Whether a sigmoid bounds the angle of a rotated box.
            "keypoint_count": 0,
            "keypoint_scale": 1,
            "keypoint_shift": 0,
        },
        "anchors_at_true_strides": True,  # Use "stride", not image size // feature map size.
        "coding": head.encoding,
        "extra": "none",  # The head predicts no masks, keypoints or angles.
    }
    return _C.YoloConfig(json.dumps(config))


def decode_boxes(head, raw_boxes, cells, strides, anchor_sizes):
    if head.encoding == "distances":
        distances = raw_boxes
        if head.box_channels > 4:
            probabilities = raw_boxes.unflatten(1, (4, -1)).softmax(2)
            distances = probabilities @ torch.arange(DFL_BIN_COUNT).double()
        top_left, bottom_right = cells + 0.5 - distances[:, :2], cells + 0.5 + distances[:, 2:]
        return torch.cat([top_left, bottom_right.maximum(top_left)], 1) * strides
    if head.encoding == "anchors":
        centers = (2 * raw_boxes[:, :2].sigmoid() - 0.5 + cells) * strides
        sizes = (2 * raw_boxes[:, 2:].sigmoid()) ** 2 * anchor_sizes
    else:
        centers, sizes = (raw_boxes[:, :2] + cells) * strides, raw_boxes[:, 2:].exp() * strides
    return box_convert(torch.cat([centers, sizes], 1), "cxcywh", "xyxy")


@torch.no_grad()
def compute_target_scores(head, boxes, scores, anchor_points, strides, gt_boxes, gt_labels):
    """Return the task-aligned assignment as [targets, predictions]; 0 means not assigned."""
    if len(gt_boxes) == 0:
        return scores.new_zeros(0, len(scores))
    centers, sizes = box_convert(gt_boxes, "xyxy", "cxcywh")[:, None].split(2, 2)
    radius = strides if head.encoding == "anchors" else sizes.maximum(strides) / 2
    is_candidate = ((anchor_points - centers).abs() <= radius).all(2)
    ious = box_iou(gt_boxes, boxes).nan_to_num() * is_candidate
    alignments = scores.T[gt_labels].sqrt() * ious**6
    topk = alignments.topk(min(10 if head.has_nms else 1, len(boxes))).indices
    is_selected = torch.zeros_like(ious).scatter(1, topk, 1) * (alignments > 0)
    is_assigned = is_selected * F.one_hot((is_selected * ious).argmax(0), len(gt_boxes)).T
    max_iou = (is_assigned * ious).amax(1, keepdim=True)
    max_alignment = (is_assigned * alignments).amax(1, keepdim=True)
    return (is_assigned * alignments * max_iou / max_alignment).nan_to_num()


def compute_distance_losses(head, raw_boxes, distances):
    """Return each positive's normalized L1 loss or, with DFL bins, its distribution focal loss."""
    if head.box_channels == 4:
        return (raw_boxes - distances).abs().sum(1) / distances.sum(1).clamp(min=1)
    distances = distances.clamp(0, DFL_BIN_COUNT - 1)
    left_bin = distances.floor().clamp(max=DFL_BIN_COUNT - 2)
    logits = raw_boxes.unflatten(1, (4, DFL_BIN_COUNT)).mT
    left_loss = F.cross_entropy(logits, left_bin.long(), reduction="none")
    right_loss = F.cross_entropy(logits, left_bin.long() + 1, reduction="none")
    return left_loss.lerp(right_loss, distances - left_bin).mean(1)


def compute_reference_losses(head, outputs, image_index, image_size, target):
    """Return one image's losses, before they are divided by the batch's number of targets."""

    def flatten_levels(levels):
        rows = []
        for level in levels:
            channels = level.shape[1] // head.anchor_count
            rows.append(level[image_index].permute(1, 2, 0).reshape(-1, channels))
        return torch.cat(rows)

    box_levels, class_levels, objectness_levels = outputs
    raw_boxes, logits = flatten_levels(box_levels), flatten_levels(class_levels)
    objectness = flatten_levels(objectness_levels) if objectness_levels else None
    grid = [
        (x, y, stride, *size)
        for level, stride, sizes in zip(box_levels, STRIDES, ANCHOR_SIZES, strict=True)
        for y in range(level.sizes[image_index][0])
        for x in range(level.sizes[image_index][1])
        for size in sizes[: head.anchor_count]
    ]
    cells, strides, anchor_sizes = torch.tensor(grid).double().split([2, 1, 2], 1)
    gt_boxes, gt_labels = target["boxes"], target["labels"]
    if head.encoding != "offsets":  # Only YOLOX does not center the image in its padding.
        top, left = (-length % SIZE_DIVISIBLE // 2 for length in image_size)
        gt_boxes = gt_boxes + torch.tensor([left, top, left, top])
    boxes = decode_boxes(head, raw_boxes, cells, strides, anchor_sizes)
    anchor_points = (cells + 0.5) * strides
    scores = logits.sigmoid() if objectness is None else logits.sigmoid() * objectness.sigmoid()
    target_scores = compute_target_scores(
        head, boxes, scores, anchor_points, strides, gt_boxes, gt_labels
    )

    gt_indices, rows = target_scores.nonzero().T
    weights, matched_boxes = target_scores[gt_indices, rows], gt_boxes[gt_indices]
    one_hot = F.one_hot(gt_labels, CLASS_COUNT).double()
    bce = F.binary_cross_entropy_with_logits
    giou_losses = generalized_box_iou_loss(boxes[rows], matched_boxes, eps=0)
    losses = {"bbox_regression": 2 * weights @ giou_losses}
    if objectness is not None:
        class_losses = bce(logits[rows], one_hot[gt_indices], reduction="none").sum(1)
        losses["objectness"] = bce(objectness[:, 0], target_scores.sum(0), reduction="sum") / 4
        losses["classification"] = weights @ class_losses / 4
        return losses
    points = anchor_points[rows]
    distances = torch.cat([points - matched_boxes[:, :2], matched_boxes[:, 2:] - points], 1)
    distance_losses = compute_distance_losses(head, raw_boxes[rows], distances / strides[rows])
    losses["classification"] = bce(logits, target_scores.T @ one_hot, reduction="sum") / 4
    losses["bbox_distances"] = weights @ distance_losses / 2
    return losses


def make_random_target(size, count):
    """Return random boxes. Box 1 nearly equals box 0, and box 3 is smaller than a grid cell."""
    corners = (torch.rand(count, 2, 2).double() * torch.tensor(size[::-1])).sort(1).values
    corners[1:2] = corners[:1] + torch.tensor([[0.3], [0.9]])
    corners[3:, 1] = corners[3:, 0] + 2
    return {
        "boxes": corners.flatten(1).float().double(),
        "labels": torch.randint(CLASS_COUNT, (count,)),
    }


def make_random_outputs(head, sizes):
    """Return the head's box, class and objectness outputs, each as a list of levels."""
    padded = [[ceil(length / SIZE_DIVISIBLE) * SIZE_DIVISIBLE for length in size] for size in sizes]

    def make_levels(channels):
        return [
            make_random_batch(
                [(h // stride, w // stride) for h, w in padded],
                head.anchor_count * channels,
                dtype=torch.float64,
            )
            for stride in STRIDES
        ]

    boxes, classes = make_levels(head.box_channels), make_levels(CLASS_COUNT)
    if head.encoding != "distances":
        return boxes, classes, make_levels(1)
    if head.box_channels == 4:  # Without DFL bins, the outputs are the distances themselves.
        for level in boxes:
            level.values.abs_()
    return boxes, classes, []


@pytest.mark.parametrize("head", HEAD_SPECS.values(), ids=HEAD_SPECS)
@given(
    seed=seeds,
    images=st.lists(
        st.tuples(st.integers(20, 70), st.integers(20, 70), st.integers(0, 4)),
        min_size=1,
        max_size=3,
    ),
)
def test_yolo_losses_and_gradients_match_per_image_reference(device, head, seed, images):
    torch.manual_seed(seed)
    config = make_config(head)
    sizes = [(height, width) for height, width, _ in images]
    targets = [make_random_target((height, width), count) for height, width, count in images]
    outputs = make_random_outputs(head, sizes)
    leaves = [level.values.requires_grad_() for levels in outputs for level in levels]

    pixels = ImageBatch.from_list(torch.zeros(3, *size, device=device) for size in sizes)
    prepared = _C.PreparedImages(pixels, config, True, torch.float64)
    device_targets = [{key: value.to(device) for key, value in t.items()} for t in targets]
    device_outputs = [[level.to(device) for level in levels] for levels in outputs]
    losses = _C.compute_yolo_losses(
        _C.YoloOutput(*device_outputs, []), pack_targets(device_targets, prepared), prepared, config
    )
    actual = {name: loss.cpu() for name, loss in losses}

    per_image = [
        compute_reference_losses(head, outputs, i, sizes[i], target)
        for i, target in enumerate(targets)
    ]
    target_count = max(sum(count for _, _, count in images), 1)
    expected = {name: sum(sums[name] for sums in per_image) / target_count for name in per_image[0]}
    # The tolerances allow for the assigner's float32 weights.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(sum(actual.values()), leaves),
        torch.autograd.grad(sum(expected.values()), leaves),
        rtol=1e-3,
        atol=1e-5,
    )
