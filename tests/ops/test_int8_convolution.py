"""PackedConv, the CPU inference convolution, in int8, compared with torch in float64.

`disabled_feature` is a CPU feature to turn off, so that each supported kernel is tested.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nopad import _C, ImageBatch
from packed_conv import KERNELS, compute_reference_conv, compute_relative_error, make_packed_conv
from roi_inputs import image_sizes, make_random_batch, seeds

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.cpu_only,
    pytest.mark.parametrize("disabled_feature", KERNELS, ids=KERNELS.values()),
]

make_int8_conv = partial(make_packed_conv, precision=_C.Precision.INT8)
# Each window is (kernel size, stride, dilation).
windows = st.sampled_from([(1, 1, 1), (1, 2, 1), (3, 2, 1), (3, 2, 2), (2, 1, 1)])
channel_counts = st.sampled_from([64, 96, 99, 112, 130, 528])
# Quantizing two normally distributed operands to 255 levels over +-4 sigma gives an error of 0.013.
MAX_INT8_ERROR = 0.015


def compute_int8_error(batch, weight, disabled_feature, stride=1, dilation=1):
    actual = make_int8_conv(weight, disabled_feature, None, stride, dilation)(batch)
    expected = compute_reference_conv(batch, weight, stride, dilation)
    return compute_relative_error(actual.values, expected.values)


@given(
    seed=seeds,
    sizes=image_sizes,
    in_channels=channel_counts,
    out_channels=channel_counts,
    window=windows,
)
def test_int8_conv_error_is_within_quantization_bound(
    disabled_feature, seed, sizes, in_channels, out_channels, window
):
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    max_images = 1 if in_channels > 500 else 3
    batch = make_random_batch([(9, 9), *sizes[:max_images]], in_channels)
    weight = torch.randn(out_channels, in_channels, kernel, kernel)
    assert compute_int8_error(batch, weight, disabled_feature, stride, dilation) < MAX_INT8_ERROR


@pytest.mark.parametrize(
    ("shape", "stride", "expects_int8"),
    [
        ((64, 96, 1, 1), 1, True),
        ((512, 256, 3, 3), 2, True),
        ((64, 96, 3, 3), 1, False),
        ((64, 3, 7, 7), 2, False),
        ((4, 256, 1, 1), 1, False),
    ],
)
def test_int8_is_selected_only_for_eligible_layers(disabled_feature, shape, stride, expects_int8):
    """Infer the compute type from the error, which exceeds 5e-3 only in int8."""
    if KERNELS[disabled_feature] == "float32":
        expects_int8 = False
    elif KERNELS[disabled_feature] == "mmla" and shape == (64, 96, 3, 3):
        expects_int8 = True  # smmla is faster than Winograd
    batch = make_random_batch([(8, 8)], shape[1])
    error = compute_int8_error(batch, torch.randn(shape), disabled_feature, stride)
    assert (error > 5e-3) == expects_int8


def test_int8_conv_is_exact_on_representable_values(disabled_feature):
    """Inputs are integers in [0, 255] and weights are pairs (w, -w), so rounding is exact."""
    values = torch.randint(256, (50, 200)).float()
    values[:, :2] = torch.tensor([0, 255.0])
    signs = torch.randint(2, (70, 100)) * 2.0 - 1
    weight = torch.stack([signs, -signs], 2).reshape(70, 200, 1, 1)
    actual = make_int8_conv(weight, disabled_feature)(ImageBatch(values, [(5, 10)])).values
    torch.testing.assert_close(actual, values @ weight[..., 0, 0].T, rtol=1e-6, atol=0)


@given(seed=seeds, window=windows, exponent=st.integers(-100, 100))
def test_int8_conv_is_accurate_on_zero_and_extreme_inputs(disabled_feature, seed, window, exponent):
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    weight, bias = torch.randn(72, 112, kernel, kernel), torch.randn(72)
    zeros, scaled = torch.zeros(112, 7, 9), torch.randn(112, 9, 6) * 2.0**exponent
    scaled[:, ::2] = 0
    layer = make_int8_conv(weight, disabled_feature, bias, stride, dilation)
    actual = layer(ImageBatch.from_list([zeros, scaled]))
    assert torch.equal(actual[0], bias[:, None, None].expand_as(actual[0]))
    batch = ImageBatch.from_list([scaled[:, 1:]])
    assert compute_int8_error(batch, weight, disabled_feature, stride, dilation) < MAX_INT8_ERROR


@given(seed=seeds, window=windows, exponent=st.integers(1, 30), downscale_weights=st.booleans())
def test_int8_conv_is_accurate_with_outlier_channel(
    disabled_feature, seed, window, exponent, downscale_weights
):
    """One input channel is scaled by 2**exponent. Its weights may be scaled inversely."""
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    batch, weight = make_random_batch([(11, 13)], 96), torch.randn(64, 96, kernel, kernel)
    batch.values[:, seed % 64] *= 2.0**exponent
    if downscale_weights:
        weight[:, seed % 64] /= 2.0**exponent
    max_error = MAX_INT8_ERROR if downscale_weights else 3 * MAX_INT8_ERROR
    assert compute_int8_error(batch, weight, disabled_feature, stride, dilation) < max_error


@given(
    seed=seeds,
    channels=st.sampled_from([96, 512, 513, 12544, 70001]),
    sign_repeats=st.integers(1, 4),
)
def test_int8_conv_does_not_saturate_on_full_scale_operands(
    disabled_feature, seed, channels, sign_repeats
):
    """`sign_repeats` varies how often adjacent weights have the same sign."""
    torch.manual_seed(seed)
    signs = (torch.randint(2, (channels,)) * 2.0 - 1).repeat_interleave(sign_repeats)[:channels]
    weight = torch.stack([signs, -signs, signs.abs(), -signs.abs()]).repeat(16, 1)
    values = torch.stack([signs, signs.relu(), signs.abs(), -signs.abs()])
    layer = make_int8_conv(weight[..., None, None], disabled_feature)
    actual = layer(ImageBatch(values, [(2, 2)])).values
    torch.testing.assert_close(actual, values @ weight.T, rtol=0, atol=0.01 * channels)


@pytest.mark.parametrize("channels", [99, 128, 600])
def test_int8_epilogue_on_strided_inputs_matches_unfused(disabled_feature, channels):
    weight, bias = torch.randn(channels, channels, 1, 1) / 9, torch.randn(channels)
    layer = make_int8_conv(weight, disabled_feature, bias)
    batch, residual = (
        ImageBatch(torch.randn(77, channels + 5)[:, 2:-3], [(7, 11)]) for _ in range(2)
    )
    output = layer(batch.with_values(batch.values.contiguous())).values
    actual = layer(batch, residual, "silu").values
    torch.testing.assert_close(actual, F.silu(output + residual.values), rtol=1e-6, atol=1e-6)
