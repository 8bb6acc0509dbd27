"""Edge cases of the ROI operators, as tables of literal values."""

from math import inf, nan

import pytest
import torch
import torchvision

from nopad import ops
from roi_inputs import ROI_OPERATORS

pytestmark = pytest.mark.kernels

RAMP_IMAGE = torch.arange(1.0, 17).reshape(4, 4)
ONES_IMAGE = torch.ones(4, 4)


@pytest.fixture
def pool_box(device):
    """Return a function that pools one box from an [H, W] tensor and returns (output, gradient)."""

    def run(name, features, box, output_size=1, **options):
        features = features.detach().to(device).requires_grad_()
        height, width = (output_size, output_size) if isinstance(output_size, int) else output_size
        channels = height * width if name.startswith("ps_") else 1
        boxes = [torch.tensor([box], dtype=features.dtype, device=device)]
        output = getattr(ops, name)(
            features.expand(1, channels, -1, -1), boxes, output_size, **options
        )
        return output.flatten().tolist(), torch.autograd.grad(output.sum(), features)[0].cpu()

    return run


ALIGNED = {"aligned": True}
TWO_SAMPLES = {"sampling_ratio": 2}


@pytest.mark.parametrize(
    ("name", "features", "box", "output_size", "options", "expected"),
    [
        # Empty and inverted boxes. The minimum size applies after scaling.
        ("roi_align", RAMP_IMAGE, (1, 1, 1, 1), 1, {}, [8.5]),
        ("roi_align", RAMP_IMAGE, (3, 3, 1, 1), 1, {}, [16]),
        ("roi_align", RAMP_IMAGE, (4, 4, 4, 4), 1, {"spatial_scale": 0.25}, [8.5]),
        ("roi_align", RAMP_IMAGE, (1, 1, 1, 1), 1, ALIGNED | TWO_SAMPLES, [3.5]),
        ("ps_roi_align", RAMP_IMAGE, (1, 1, 1, 1), 1, TWO_SAMPLES, [3.5]),
        ("roi_align", RAMP_IMAGE, (3, 3, 1, 1), 2, ALIGNED | TWO_SAMPLES, [11, 10, 7, 6]),
        ("ps_roi_align", RAMP_IMAGE, (3, 3, 1, 1), 2, TWO_SAMPLES, [11, 10, 7, 6]),
        # Out-of-bounds samples count in the mean.
        ("roi_align", ONES_IMAGE, (0, 0, 8, 4), 1, {}, [0.5]),
        ("roi_align", torch.tensor([[5.0]]), (0, 0, 1, 1), 2, {}, [5, 5, 5, 5]),
        ("roi_align", torch.tensor([[5.0]]), (0, 0, 2, 2), 2, {}, [5, 0, 0, 0]),
        # Box coordinates are rounded half away from zero.
        *(
            ("roi_pool", RAMP_IMAGE, (0, 0, x, 0), 1, {}, [value])
            for x, value in ((0.49, 1), (0.5, 2), (1.5, 3), (2.5, 4))
        ),
        *(
            ("ps_roi_pool", RAMP_IMAGE, (0, 0, x, 1), 1, {}, [value])
            for x, value in ((1.49, 1), (1.5, 1.5), (2.5, 2))
        ),
        *(
            (name, RAMP_IMAGE, (x, 0, x, 0), 1, {}, [value])
            for name in ("roi_pool", "ps_roi_pool")
            for x, value in ((-0.49, 1), (-0.5, 0))
        ),
        ("roi_pool", RAMP_IMAGE, (1, 1, 1, 1), 2, {}, [6] * 4),
        ("roi_pool", RAMP_IMAGE, (3, 3, 1, 1), 2, {}, [16] * 4),
        # Empty bins give 0.
        ("roi_pool", -RAMP_IMAGE, (2, 2, 5, 5), 2, {}, [-11, 0, 0, 0]),
        ("ps_roi_pool", -RAMP_IMAGE, (2, 2, 5, 5), 2, {}, [-11, 0, 0, 0]),
        # ps_roi_pool never reads the last row and column.
        ("ps_roi_pool", RAMP_IMAGE, (0, 0, 4, 4), 1, {}, [6]),
        ("ps_roi_pool", torch.tensor([[5.0]]), (0, 0, 1, 1), 1, {}, [0]),
        # Huge coordinates do not overflow when they are converted to integers.
        *(
            ("roi_pool", RAMP_IMAGE, (0, 0, limit, limit), 1, {}, [16])
            for limit in (1e9, 3e9, 3e38)
        ),
        *(
            ("ps_roi_pool", RAMP_IMAGE, (0, 0, limit, limit), 1, {}, [6])
            for limit in (1e9, 3e9, 3e38)
        ),
    ],
)
def test_roi_degenerate_or_out_of_bounds_box_gives_expected_values(
    pool_box, name, features, box, output_size, options, expected
):
    assert pool_box(name, features, box, output_size, **options)[0] == expected


@pytest.mark.parametrize(("x", "expected"), [(-1.001, 0), (-1, 1), (4, 4), (4.001, 0)])
def test_roi_align_sample_bounds_are_inclusive(pool_box, x, expected):
    box = (x - 0.5, -0.5, x + 0.5, 0.5)
    assert pool_box("roi_align", RAMP_IMAGE, box, sampling_ratio=1)[0] == [expected]


@pytest.mark.parametrize(("name", "options"), [("roi_align", ALIGNED), ("ps_roi_align", {})])
@pytest.mark.parametrize("box", [(1, 1, 1, 1), (3, 3, 1, 1), (3, 1, 1, 3)])
def test_aligned_box_with_zero_adaptive_samples_gives_zeros(pool_box, name, options, box):
    values, gradient = pool_box(name, RAMP_IMAGE, box, 2, **options)
    assert values == [0] * 4
    assert not gradient.any()


@pytest.mark.parametrize("name", ROI_OPERATORS)
@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("coordinate_index", range(4))
def test_roi_non_finite_box_gives_zeros(pool_box, name, value, coordinate_index):
    box = [0, 0, 3, 3]
    box[coordinate_index] = value
    option_sets = [{}, TWO_SAMPLES] if "align" in name else [{}]
    for options in option_sets:
        values, gradient = pool_box(name, RAMP_IMAGE, box, 2, **options)
        assert values == [0] * 4
        assert not gradient.any()


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
@pytest.mark.parametrize("options", [{}, TWO_SAMPLES])
def test_roi_align_overflowing_box_width_gives_zeros(pool_box, name, options):
    values, gradient = pool_box(name, RAMP_IMAGE, (-3e38, 0, 3e38, 3), **options)
    assert values == [0]
    assert not gradient.any()


@pytest.mark.parametrize("size", [5000, 65536, 1e5, 1e6])
def test_roi_align_counts_out_of_bounds_samples_in_mean(pool_box, size):
    # With one sample per pixel, four samples per axis are in bounds. ps_roi_align shifts the box
    # by half a pixel, which puts a fifth sample exactly on the boundary.
    for name, in_bounds_count in (("roi_align", 16), ("ps_roi_align", 25)):
        actual, _ = pool_box(name, ONES_IMAGE, (0, 0, size, size))
        assert actual == pytest.approx([in_bounds_count / size**2], abs=0, rel=1e-5)


@pytest.mark.parametrize("name", ["roi_align", "ps_roi_align"])
def test_roi_align_huge_box_gives_nearly_zero(pool_box, name):
    (value,), gradient = pool_box(name, ONES_IMAGE, (-1e9, -1e9, 1e9, 1e9))
    assert 0 <= value < 1e-12
    assert gradient.isfinite().all()


@pytest.mark.parametrize("name", ROI_OPERATORS)
@pytest.mark.parametrize("value", [nan, inf])
def test_roi_non_finite_feature_affects_only_overlapping_boxes(pool_box, name, value):
    features = RAMP_IMAGE.clone()
    features[0, 0] = value
    torch.testing.assert_close(pool_box(name, features, (0, 0, 2, 2))[0], [value], equal_nan=True)
    assert pool_box(name, features, (-9, -9, -5, -5))[0] == [0]
    assert pool_box(name, features, (2, 2, 3, 3))[0] == pool_box(name, RAMP_IMAGE, (2, 2, 3, 3))[0]


def test_roi_pool_preserves_negative_infinity(pool_box):
    assert pool_box("roi_pool", ONES_IMAGE * -inf, (0, 0, 3, 3))[0] == [-inf]


def test_roi_pool_gradient_flows_to_first_maximum(pool_box):
    assert pool_box("roi_pool", ONES_IMAGE, (1, 1, 3, 3))[1].nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_pool"])
def test_roi_pool_empty_bin_has_zero_gradient(pool_box, name):
    assert pool_box(name, -RAMP_IMAGE, (2, 2, 5, 5), 2)[1].nonzero().tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("dtype", "widths"), [(torch.float32, [57, 114, 121]), (torch.float64, [29, 58, 116, 123])]
)
def test_roi_pool_reproduces_torchvision_rounding_past_box_edge(pool_box, dtype, widths):
    ramp = torch.arange(130, dtype=dtype)[None]
    last_bins = {
        w: pool_box("roi_pool", ramp, (0, 0, w - 1, 0), (1, 7))[0][-1] for w in range(1, 129)
    }
    assert [width for width, last in last_bins.items() if last == width] == widths
    box = torch.tensor([[0, 0, widths[0] - 1, 0]], dtype=dtype)
    assert torchvision.ops.roi_pool(ramp[None, None], [box], (1, 7)).max() == widths[0]


def test_ps_roi_pool_gradient_is_correct_at_right_and_bottom_edges(pool_box):
    expected = torch.zeros(4, 4)
    expected[:3, :3] = 1 / 9
    torch.testing.assert_close(pool_box("ps_roi_pool", RAMP_IMAGE, (0, 0, 4, 4))[1], expected)
