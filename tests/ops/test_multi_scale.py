"""ROI align over a feature pyramid: level assignment, stride inference and argument errors."""

from math import ceil, inf, nan

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from nopad import ImageBatch, ops
from roi_inputs import make_random_batch, make_random_boxes, seeds

pytestmark = pytest.mark.kernels

STRIDES = (4, 8, 16, 32)
SPATIAL_SCALES = [1 / stride for stride in STRIDES]
FEATMAP_NAMES = ["0", "1", "2", "3"]


def make_pyramid(height, width, device):
    """Return feature maps that are filled with their FPN level, 2 to 5."""
    return {
        name: torch.full((1, 1, ceil(height / stride), ceil(width / stride)), level, device=device)
        for name, stride, level in zip(FEATMAP_NAMES, STRIDES, (2.0, 3.0, 4.0, 5.0), strict=True)
    }


@pytest.mark.parametrize(
    ("box", "expected_level"),
    [
        ((0, 0, 1, 1), 2),
        ((0, 0, 111.9999, 111.9999), 2),
        ((0, 0, 111.99995, 111.99995), 3),
        ((0, 0, 223.9998, 223.9998), 3),
        ((0, 0, 223.9999, 223.9999), 4),
        ((0, 0, 447.999, 447.999), 4),
        ((0, 0, 448, 448), 5),
        ((0, 0, 1000, 1000), 5),
        ((50, 50, 50, 50), 2),
        ((300, 300, 50, 50), 4),
        # An invalid box reads no level, so its output is 0.
        ((300, 50, 50, 300), 0),
        ((0, 0, nan, 50), 0),
        ((0, 0, inf, 50), 0),
    ],
)
def test_multi_scale_roi_align_selects_level_by_area(device, box, expected_level):
    levels = list(make_pyramid(1024, 1024, device).values())
    boxes = [torch.tensor([box], dtype=torch.float32, device=device)]
    actual = ops.multi_scale_roi_align(levels, boxes, 1, SPATIAL_SCALES, 2)
    assert actual.item() == pytest.approx(expected_level)


@given(
    seed=seeds,
    sizes=st.lists(st.tuples(st.integers(1, 500), st.integers(1, 500)), min_size=1, max_size=3),
    sampling_ratio=st.sampled_from([0, 2]),
    canonical_scale=st.sampled_from([64, 224]),
)
def test_pooler_output_and_gradients_match_torchvision(
    device, seed, sizes, sampling_ratio, canonical_scale
):
    torch.manual_seed(seed)
    features = {
        name: make_random_batch([(ceil(h / stride), ceil(w / stride)) for h, w in sizes], 5)
        for name, stride in zip(FEATMAP_NAMES, STRIDES, strict=True)
    }
    inputs = [level.values.requires_grad_() for level in features.values()]
    boxes = [make_random_boxes(7, *size) for size in sizes]
    arguments = (FEATMAP_NAMES, 3, sampling_ratio)
    pooler = ops.MultiScaleRoIAlign(*arguments, canonical_scale=canonical_scale, strides=STRIDES)
    reference = torchvision.ops.MultiScaleRoIAlign(*arguments)
    reference.scales = SPATIAL_SCALES
    reference.map_levels = torchvision.ops.poolers.LevelMapper(2, 5, canonical_scale)

    device_features = {name: level.to(device) for name, level in features.items()}
    actual = pooler(device_features, [tensor.to(device) for tensor in boxes], sizes).cpu()
    expected = torch.cat(
        [
            reference(
                {name: level[i][None] for name, level in features.items()}, [boxes[i]], [size]
            )
            for i, size in enumerate(sizes)
        ]
    )
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad_output),
        torch.autograd.grad(expected, inputs, grad_output),
    )


def test_multi_scale_roi_align_passes_gradcheck(device):
    levels = [
        make_random_batch([size, (2, 2)], 2, device, torch.float64) for size in ((4, 6), (2, 3))
    ]
    boxes = [torch.tensor([box], device=device) for box in ([0.0, 1, 5, 4], [0.0, 0, 1, 1])]

    def pool_levels(*values):
        features = [level.with_values(x) for level, x in zip(levels, values, strict=True)]
        return ops.multi_scale_roi_align(features, boxes, 2, [1, 0.5], canonical_scale=32)

    assert torch.autograd.gradcheck(
        pool_levels, [level.values.requires_grad_() for level in levels]
    )


@pytest.mark.parametrize("height", [1, 20, 22, 33, 45, 65, 67, 600])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_pooler_infers_correct_strides_for_small_height_then_square(device, height, is_ragged):
    pooler = ops.MultiScaleRoIAlign(FEATMAP_NAMES, 1, 2)
    for size in ((height, 600), (600, 600)):
        features = {name: torch.rand_like(x) for name, x in make_pyramid(*size, device).items()}
        boxes = [make_random_boxes(20, *size).to(device)]
        expected = ops.multi_scale_roi_align(list(features.values()), boxes, 1, SPATIAL_SCALES, 2)
        if is_ragged:
            features = {name: ImageBatch.from_list(level) for name, level in features.items()}
        assert torch.equal(pooler(features, boxes, [size]), expected)


@pytest.mark.parametrize(
    ("featmap_names", "input_names", "message"),
    [
        (FEATMAP_NAMES, FEATMAP_NAMES[::-1], "scales must be half the previous one"),
        (["0", "2"], FEATMAP_NAMES, "scales must be half the previous one"),
        (["0", "pool"], FEATMAP_NAMES, "x has no key 'pool'"),
    ],
)
def test_pooler_rejects_invalid_pyramid(device, featmap_names, input_names, message):
    pyramid = make_pyramid(256, 256, device)
    features = {name: pyramid[name] for name in input_names}
    pooler = ops.MultiScaleRoIAlign(featmap_names, 1, 2)
    with pytest.raises(ValueError, match=message):
        pooler(features, [torch.ones(1, 4, device=device)], [(256, 256)])


def test_multi_scale_roi_align_rejects_mismatched_image_counts(device):
    levels = [make_random_batch([(4, 4)] * count, 1, device) for count in (1, 3)]
    with pytest.raises(ValueError, match="must have equal image counts, got 1 and 3"):
        ops.multi_scale_roi_align(levels, [], 1, [1, 0.5])
