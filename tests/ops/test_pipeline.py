"""The batched pre- and post-processing operators, compared with torchvision on each image."""

import math
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import FCOS
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou, clip_boxes_to_image

from nopad import BoxBatch, ImageBatch
from roi_inputs import image_sizes, make_random_boxes, seeds

pytestmark = pytest.mark.kernels

dtypes = st.sampled_from([torch.float32, torch.float64])


def flatten_sizes(sizes):
    return [length for size in sizes for length in size]


def to_batch_indices(matches, offset):
    """Convert per-image target indices to batch indices. Negative values mean no match."""
    return [index + offset if index >= 0 else index for index in matches]


@given(seed=seeds, sizes=image_sizes, dtype=dtypes, is_uint8=st.booleans(), is_hwc=st.booleans())
def test_resize_normalize_matches_interpolate_and_pad(device, seed, sizes, dtype, is_uint8, is_hwc):
    torch.manual_seed(seed)
    uint8_images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
    float_images = [image.to(dtype) / 255 for image in uint8_images]
    resized = torch.randint(1, 60, (len(sizes), 2))
    padded = (resized + torch.randint(3, resized.shape)).tolist()
    mean, std = torch.rand(3, 1, 1, dtype=dtype), torch.rand(3, 1, 1, dtype=dtype) + 0.5
    reverse_channels = [index % 2 for index in range(len(sizes))]
    inputs = []
    for image, reverse in zip(
        uint8_images if is_uint8 else float_images, reverse_channels, strict=True
    ):
        pixels = image.flip(0) if reverse else image
        if is_hwc:
            inputs.append(pixels.permute(1, 2, 0).contiguous().permute(2, 0, 1).to(device))
        else:
            inputs.append(pixels.mT.contiguous().mT.to(device))
    values = torch.ops.nopad.resize_normalize(
        inputs,
        reverse_channels,
        flatten_sizes(resized.tolist()),
        flatten_sizes(padded),
        mean.flatten().tolist(),
        std.flatten().tolist(),
        dtype,
    )
    outputs = ImageBatch(values.cpu(), padded)
    for actual, image, (h, w) in zip(outputs, float_images, resized.tolist(), strict=True):
        expected = F.interpolate(((image - mean) / std)[None], (h, w), mode="bilinear")[0]
        padding = (0, actual.shape[2] - w, 0, actual.shape[1] - h)
        torch.testing.assert_close(actual, F.pad(expected, padding))


@given(
    seed=seeds,
    counts=st.lists(st.sampled_from([0, 1, 7, 500]), max_size=5),
    k=st.sampled_from([0, 1, 7, 100, 1000]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_segment_topk_matches_stable_argsort(device, seed, counts, k, dtype):
    torch.manual_seed(seed)
    values = torch.tensor([*range(-20, 20), -0.0, math.inf, -math.inf, math.nan], dtype=dtype)
    scores = values[torch.randint(len(values), (sum(counts),))]
    offsets = list(accumulate(counts, initial=0))
    expected = [
        offset + row
        for offset, segment in zip(offsets, scores.split(counts), strict=False)
        for row in segment.argsort(descending=True, stable=True)[:k].tolist()
    ]
    assert torch.ops.nopad.segment_topk(scores.to(device), offsets, k).tolist() == expected


def test_segment_topk_rejects_decreasing_offsets(device):
    message = r"segment_topk: offsets must be non-decreasing from 0 to .* 3"
    with pytest.raises(ValueError, match=message):
        torch.ops.nopad.segment_topk(torch.ones(3, device=device), [0, 4, 3], 1)


def test_grid_anchors_matches_torchvision(device):
    generator = AnchorGenerator(((32, 48), (64,)), ((0.5, 1.0), (1.0, 2.0, 3.0)))
    sizes, strides = [(3, 5), (2, 1)], [(4, 3), (8, 7)]
    expected = generator.grid_anchors(sizes, [list(torch.tensor(stride)) for stride in strides])
    # Each grid is (height, width, stride_y, stride_x, first_anchor, anchor_count).
    grids = [*sizes[0], *strides[0], 0, 4, *sizes[1], *strides[1], 4, 3]
    actual = torch.ops.nopad.grid_anchors(torch.cat(generator.cell_anchors).to(device), grids)
    assert torch.equal(actual.cpu(), torch.cat(expected))


@given(seed=seeds, sizes=image_sizes, class_count=st.integers(1, 3), dtype=dtypes)
def test_decode_boxes_matches_torchvision(device, seed, sizes, class_count, dtype):
    torch.manual_seed(seed)
    coder = BoxCoder((10, 9, 0.5, 5))
    references = BoxBatch.from_list(make_random_boxes(h % 5, h, w).to(dtype) for h, w in sizes)
    deltas = [torch.randn(len(boxes), class_count * 4, dtype=dtype) * 2 for boxes in references]
    actual = torch.ops.nopad.decode_boxes(
        torch.cat(deltas).to(device),
        references.values.to(device),
        references.offsets,
        flatten_sizes(sizes),
        coder.weights,
        coder.bbox_xform_clip,
    )
    expected = []
    for image_deltas, boxes, size in zip(deltas, references, sizes, strict=True):
        decoded = coder.decode_single(image_deltas, boxes).reshape(len(boxes), class_count, 4)
        expected.append(clip_boxes_to_image(decoded, size))
    torch.testing.assert_close(actual.cpu(), torch.cat(expected))


def test_decode_boxes_computes_bfloat16_deltas_in_float32(device):
    box = torch.tensor([[515.0, 1027, 601, 1101]], device=device)
    deltas = torch.zeros(1, 4, dtype=torch.bfloat16, device=device)
    actual = torch.ops.nopad.decode_boxes(deltas, box, [0, 1], [2000, 2000], [1, 1, 1, 1], 4)
    assert torch.equal(actual[0], box)


@given(
    seed=seeds,
    counts=st.lists(st.integers(0, 6), max_size=4),
    allow_low_quality_matches=st.booleans(),
    dtype=dtypes,
)
def test_match_boxes_matches_torchvision(device, seed, counts, allow_low_quality_matches, dtype):
    torch.manual_seed(seed)

    def make_integer_boxes(count):  # Integer coordinates produce many IoU ties.
        return make_random_boxes(count, 12, 12, min_size=1).round().to(dtype)

    boxes = BoxBatch.from_list(make_integer_boxes(5 + 30 * count) for count in counts)
    targets = BoxBatch.from_list(make_integer_boxes(count) for count in counts)
    actual = torch.ops.nopad.match_boxes(
        boxes.values.to(device),
        boxes.offsets,
        targets.values.to(device),
        targets.offsets,
        0.3,
        0.7,
        allow_low_quality_matches,
    )
    matcher = Matcher(0.7, 0.3, allow_low_quality_matches)
    expected = []
    for image_boxes, gt_boxes, offset in zip(boxes, targets, targets.offsets, strict=False):
        if len(gt_boxes) == 0:
            expected += [Matcher.BELOW_LOW_THRESHOLD] * len(image_boxes)
        else:
            expected += to_batch_indices(matcher(box_iou(gt_boxes, image_boxes)).tolist(), offset)
    assert actual.tolist() == expected


@given(seed=seeds, counts=st.lists(st.integers(0, 6), min_size=1, max_size=3), dtype=dtypes)
def test_match_anchor_centers_matches_fcos(device, seed, counts, dtype):
    torch.manual_seed(seed)
    strides = (4, 8, 16)
    generator = AnchorGenerator(((4,), (8,), (16,)), (1.0,))
    # FCOS.compute_loss passes its matches to the head as the last argument. This stub returns them.
    head = SimpleNamespace(compute_loss=lambda *args: args[-1])
    fcos = SimpleNamespace(center_sampling_radius=1.5, head=head)
    anchors, targets, expected = [], [], []
    for count in counts:
        height, width = torch.randint(20, 120, (2,)).tolist()
        sizes = [(height // stride, width // stride) for stride in strides]
        levels = generator.grid_anchors(sizes, [[torch.tensor(stride)] * 2 for stride in strides])
        boxes = make_random_boxes(count, height, width, min_size=2).round().to(dtype)
        (matches,) = FCOS.compute_loss(
            fcos, [{"boxes": boxes}], None, [torch.cat(levels).to(dtype)], list(map(len, levels))
        )
        expected += to_batch_indices(matches.tolist(), sum(map(len, targets)))
        anchors += levels
        targets.append(boxes)
    actual = torch.ops.nopad.match_anchor_centers(
        torch.cat(anchors).to(device, dtype),
        list(accumulate(map(len, anchors), initial=0)),
        torch.cat(targets).to(device),
        list(accumulate(counts, initial=0)),
        1.5,
    )
    assert actual.tolist() == expected
