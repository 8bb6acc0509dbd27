"""ROI align on int8 and uint8 values."""

import warnings

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from nopad import ImageBatch, ops
from roi_inputs import roi_cases

pytestmark = pytest.mark.kernels


def pool_one_box(values, box, device, dtype=torch.uint8, **options):
    input = torch.tensor(values, dtype=dtype, device=device)[None, None]
    boxes = [torch.tensor([box], dtype=torch.float32, device=device)]
    return ops.quantized_roi_align(input, boxes, 1, sampling_ratio=1, **options).item()


@pytest.mark.parametrize("zero_point", [0, 1, 7])
@pytest.mark.parametrize(("low", "expected"), [(0, 0), (1, 2), (2, 2)])
def test_quantized_roi_align_rounds_half_to_even_before_adding_zero_point(
    device, zero_point, low, expected
):
    row = [low + zero_point, low + 1 + zero_point]
    actual = pool_one_box([row], (0, 0, 1, 1), device, scale=0.1, zero_point=zero_point)
    assert actual == expected + zero_point


def test_quantized_roi_align_returns_zero_point_for_out_of_bounds_or_nan_box(device):
    for box in ((50, 50, 60, 60), (0, 0, float("nan"), 1)):
        assert pool_one_box([[200]], box, device, scale=0.5, zero_point=9) == 9


def test_quantized_roi_align_supports_coordinates_above_255(device):
    row = [0] * 299 + [77] * 3
    assert pool_one_box([row], (299, 0, 301, 1), device, scale=1, zero_point=0) == 77


@pytest.mark.parametrize(("value", "expected"), [(100, 127), (-100, -128), (3, 25)])
def test_quantized_roi_align_saturates_when_requantizing(device, value, expected):
    options = {"scale": 1, "zero_point": 0, "output_scale": 0.1, "output_zero_point": -5}
    assert pool_one_box([[value]], (0, 0, 1, 1), device, torch.int8, **options) == expected


@given(
    case=roi_cases("roi_align"),
    dtype=st.sampled_from([torch.int8, torch.uint8]),
    output_scale=st.sampled_from([None, 0.03, 0.2]),
)
def test_quantized_roi_align_matches_rounded_float_result(device, case, dtype, output_scale):
    info, scale, zero_point = torch.iinfo(dtype), 0.05, 11
    images = [torch.randint(info.min, info.max + 1, x.shape, dtype=dtype) for x in case.images]
    actual = ops.quantized_roi_align(
        ImageBatch.from_list(images).to(device),
        [boxes.to(device) for boxes in case.boxes],
        **case.options,
        scale=scale,
        zero_point=zero_point,
        output_scale=output_scale,
    )
    dequantized = case.run_torchvision([(image.float() - zero_point) * scale for image in images])
    expected = (dequantized / (output_scale or scale) + zero_point).clamp(info.min, info.max)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=0.501)


@pytest.mark.parametrize("dtype", ["quint8", "qint8"])
def test_roi_align_accepts_torch_quantized_tensors(device, dtype):
    float_input = torch.randn(2, 3, 9, 9)
    boxes = torch.tensor([[0.0, 1, 1, 7, 8], [1, 0, 2, 5, 9]])
    with warnings.catch_warnings(action="ignore"):  # The quantized dtypes are deprecated.
        input = torch.quantize_per_tensor(float_input.to(device), 0.05, 60, getattr(torch, dtype))
        actual = ops.roi_align(input, boxes.to(device), 2)
        quantized_boxes = torch.quantize_per_tensor(boxes.to(device), 1, 0, input.dtype)
        assert torch.equal(ops.roi_align(input, quantized_boxes, 2).int_repr(), actual.int_repr())
    assert (actual.dtype, actual.q_scale(), actual.q_zero_point()) == (input.dtype, 0.05, 60)
    expected = torchvision.ops.roi_align(input.dequantize().cpu(), boxes, 2)
    torch.testing.assert_close(actual.dequantize().cpu(), expected, rtol=0, atol=0.0251)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": 0}, ValueError, "scale must be a positive"),
        ({"zero_point": 256}, ValueError, "zero_point must be from 0 to 255"),
        ({"output_zero_point": -1}, ValueError, "output_zero_point must be from 0 to 255"),
        ({"dtype": torch.float32}, TypeError, "int8 or uint8"),
    ],
)
def test_quantized_roi_align_error_mentions_invalid_argument(device, options, error, message):
    with pytest.raises(error, match=message):
        pool_one_box([[1]], (0, 0, 1, 1), device, **{"scale": 1, "zero_point": 0} | options)
