"""PackedConv, the CPU inference convolution, compared with torch in float64.

"fast" precision uses 16-bit GEMMs. `disabled_feature` is a CPU feature to turn off, so that each
supported kernel is tested; None selects exact (float32) precision.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nopad import _C, ImageBatch
from packed_conv import KERNELS, compute_reference_conv, compute_relative_error, make_packed_conv
from roi_inputs import image_sizes, make_random_batch, seeds
from threads import run_with_threads

pytestmark = [pytest.mark.kernels, pytest.mark.cpu_only]

parametrize_kernels = pytest.mark.parametrize("disabled_feature", KERNELS, ids=KERNELS.values())
parametrize_kernels_and_exact = pytest.mark.parametrize(
    "disabled_feature", [None, *KERNELS], ids=["exact", *KERNELS.values()]
)
parametrize_low_precisions = pytest.mark.parametrize(
    "precision", [_C.Precision.FAST, _C.Precision.INT8]
)
# Each window is (kernel size, stride, dilation).
windows = st.sampled_from([(1, 1, 1), (1, 2, 1), (3, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 2)])
# Without VNNI, only the larger counts select a low-precision kernel.
channel_counts = st.sampled_from([32, 33, 48, 96, 99, 112, 130, 528])
ACTIVATIONS = ("relu", "relu6", "hardswish", "silu", "gelu")


def compute_packed_error(batch, weight, disabled_feature, **options):
    actual = make_packed_conv(weight, disabled_feature, **options)(batch).values
    return compute_relative_error(actual, compute_reference_conv(batch, weight, **options).values)


def compute_bfloat16_error(batch, weight, **options):
    """Return the error that comes from rounding the operands and the output to bfloat16."""
    expected = compute_reference_conv(batch, weight, **options).values
    actual = compute_reference_conv(batch.to(torch.bfloat16), weight.bfloat16(), **options).values
    return compute_relative_error(actual.bfloat16(), expected)


def assert_error_below_bfloat16(batch, weight, disabled_feature, **options):
    error = compute_packed_error(batch, weight, disabled_feature, **options)
    assert error < compute_bfloat16_error(batch, weight, **options)


@parametrize_kernels
@given(
    seed=seeds,
    sizes=image_sizes,
    in_channels=channel_counts,
    out_channels=channel_counts,
    window=windows,
)
def test_fast_conv_error_is_below_bfloat16(
    disabled_feature, seed, sizes, in_channels, out_channels, window
):
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    max_images = 1 if in_channels > 500 else 3
    batch = make_random_batch([(9, 9), *sizes[:max_images]], in_channels)
    weight = torch.randn(out_channels, in_channels, kernel, kernel)
    assert_error_below_bfloat16(batch, weight, disabled_feature, stride=stride, dilation=dilation)


@parametrize_kernels
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64, 3, 7, 7), {"stride": 2}),
        ((96, 8, 3, 3), {"groups": 12}),
        ((160, 112, 1, 1), {"groups": 2}),
    ],
)
def test_fast_stem_and_grouped_conv_error_is_below_bfloat16(disabled_feature, shape, options):
    batch = make_random_batch([(70, 90), (1, 1), (33, 2)], shape[1] * options.get("groups", 1))
    assert_error_below_bfloat16(batch, torch.randn(shape), disabled_feature, **options)


@parametrize_kernels_and_exact
@pytest.mark.parametrize(
    ("in_channels", "out_channels"), [(16, 33), (80, 70), (144, 130), (400, 64)]
)
def test_stride_2_winograd_is_accurate_across_channel_counts(
    disabled_feature, in_channels, out_channels
):
    batch = make_random_batch([(41, 70), (1, 1), (8, 9), (2, 17)], in_channels)
    weight = torch.randn(out_channels, in_channels, 3, 3)
    if disabled_feature is None:
        assert compute_packed_error(batch, weight, None, stride=2) < 2e-6
    else:
        assert_error_below_bfloat16(batch, weight, disabled_feature, stride=2)


@parametrize_kernels
@pytest.mark.parametrize("kernel", [1, 3])
def test_fast_conv_selects_expected_compute_type(disabled_feature, kernel):
    """Infer the compute type from the error: 16-bit types exceed 1e-5, and bfloat16 1e-3."""
    batch, weight = make_random_batch([(8, 8)], 96), torch.randn(64, 96, kernel, kernel)
    error = compute_packed_error(batch, weight, disabled_feature)
    kernel_set = KERNELS[disabled_feature]
    is_arm_winograd = kernel_set in ("neon", "mmla") and kernel == 3  # stays float32
    assert (error > 1e-5) == (kernel_set != "float32" and not is_arm_winograd)
    if kernel_set != "neon":  # float16's error is too close to 1e-3
        assert (error > 1e-3) == (kernel_set in ("amx", "mmla") and kernel == 1)


@parametrize_kernels
@given(seed=seeds, window=windows, exponent=st.integers(-100, 100))
def test_fast_conv_is_accurate_on_zero_and_extreme_inputs(disabled_feature, seed, window, exponent):
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    weight, bias = torch.randn(72, 112, kernel, kernel), torch.randn(72)
    zeros, scaled = torch.zeros(112, 7, 9), torch.randn(112, 9, 6) * 2.0**exponent
    scaled[:, ::2] = 0
    layer = make_packed_conv(weight, disabled_feature, bias, stride, dilation)
    actual = layer(ImageBatch.from_list([zeros, scaled]))
    assert torch.equal(actual[0], bias[:, None, None].expand_as(actual[0]))
    batch = ImageBatch.from_list([scaled[:, 1:]])
    assert_error_below_bfloat16(batch, weight, disabled_feature, stride=stride, dilation=dilation)


@parametrize_kernels
@given(seed=seeds, window=windows, exponent=st.integers(1, 30), downscale_weights=st.booleans())
def test_fast_conv_is_accurate_with_outlier_channel(
    disabled_feature, seed, window, exponent, downscale_weights
):
    """Folding a batch norm can give the outlier channel proportionally small weights."""
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    batch, weight = make_random_batch([(11, 13)], 96), torch.randn(64, 96, kernel, kernel)
    batch.values[:, seed % 64] *= 2.0**exponent
    if downscale_weights:
        weight[:, seed % 64] /= 2.0**exponent
    assert_error_below_bfloat16(batch, weight, disabled_feature, stride=stride, dilation=dilation)


@parametrize_kernels
@given(
    seed=seeds,
    shape=st.sampled_from([(512, 1), (513, 1), (12544, 1), (70001, 1), (512, 3), (2064, 3)]),
    std=st.sampled_from([0, 0.1, 1]),
)
def test_fast_conv_does_not_overflow_when_input_is_parallel_to_weights(
    disabled_feature, seed, shape, std
):
    torch.manual_seed(seed)
    channels, kernel = shape
    pixel = (1 + std * torch.randn(channels)) * (torch.rand(channels) - 0.5).sign()
    batch = ImageBatch(pixel.repeat(4, 1), [(2, 2)])
    weight = (torch.tensor([1.0, -1]).repeat(32)[:, None] * pixel)[..., None, None]
    actual = make_packed_conv(weight.repeat(1, 1, kernel, kernel), disabled_feature)(batch).values
    tap_count = min(kernel, 2) ** 2  # the taps that fall inside the 2x2 image
    expected = pixel.double().square().sum() * torch.tensor([1, -1]).repeat(4, 32) * tap_count
    torch.testing.assert_close(actual.double(), expected, rtol=3e-3, atol=0)


@parametrize_kernels
@parametrize_low_precisions
@given(
    seed=seeds,
    window=windows,
    channels=channel_counts,
    value=st.sampled_from([torch.nan, -torch.nan, torch.inf, -torch.inf]),
    has_zero_weights=st.booleans(),
)
def test_low_precision_conv_propagates_non_finite_input(
    disabled_feature, precision, seed, window, channels, value, has_zero_weights
):
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    batch = make_random_batch([(3, 2), (6, 7), (2, 5)], channels)
    weight = torch.randn(64, channels, kernel, kernel)
    batch[1][seed % channels, 2, 4] = value
    if has_zero_weights:
        weight[:, seed % channels] *= 0
    layer = make_packed_conv(weight, disabled_feature, None, stride, dilation, precision=precision)
    actual, expected = layer(batch), compute_reference_conv(batch, weight, stride, dilation)
    assert not expected.values.isfinite().all()
    assert not (actual.values.isfinite() & ~expected.values.isfinite()).any()
    assert actual[0].isfinite().all()
    assert actual[2].isfinite().all()


@parametrize_kernels
@parametrize_low_precisions
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (1, 1), (3, 2)])
@pytest.mark.parametrize("channels", [36, 112, 272, 592])
def test_low_precision_conv_is_bitwise_invariant_to_batch_and_thread_count(
    disabled_feature, precision, kernel, stride, channels
):
    batch = make_random_batch([(31, 45), (5, 3), (62, 17)], channels)
    batch[1].mul_(1e6)
    weight = torch.randn(150, channels, kernel, kernel).to(memory_format=torch.channels_last)

    def pack_and_run(images=batch):
        layer = make_packed_conv(weight, disabled_feature, stride=stride, precision=precision)
        return layer(images, activation="gelu").values

    expected = torch.cat([pack_and_run(batch[[index]]) for index in range(3)])
    for thread_count in (1, 2, 16):
        assert torch.equal(run_with_threads(thread_count, pack_and_run), expected)


@parametrize_kernels_and_exact
@given(
    seed=seeds,
    sizes=image_sizes,
    window=windows,
    channels=st.sampled_from([5, 32, 99, 112]),
    is_depthwise=st.booleans(),
    activation=st.sampled_from(ACTIVATIONS),
)
def test_fused_epilogue_on_strided_inputs_matches_unfused(
    disabled_feature, seed, sizes, window, channels, is_depthwise, activation
):
    torch.manual_seed(seed)
    kernel, stride, dilation = window
    groups = channels if is_depthwise else 1
    weight, bias = torch.randn(channels, channels // groups, kernel, kernel), torch.randn(channels)
    layer = make_packed_conv(weight / 4, disabled_feature, bias, stride, dilation, groups)
    batch = ImageBatch(make_random_batch(sizes, channels + 5).values[:, 2:-3], sizes)
    output = layer(ImageBatch(batch.values.contiguous(), sizes))
    residual = output.with_values(make_random_batch(output.sizes, channels + 1).values[:, 1:])

    expected = getattr(F, activation)((output.values + residual.values).double())
    actual = layer(batch, residual, activation).values
    torch.testing.assert_close(actual.double(), expected, rtol=5e-7, atol=5e-7)

    expected = layer(batch, None, activation).values + residual.values
    actual = layer(batch, residual, activation, residual_after_activation=True).values
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_activation_matches_torch_over_full_range(activation, dtype):
    extremes = torch.tensor([1e-30, 88, 1e4, 1e30, torch.nan])
    values = torch.cat([torch.linspace(-12, 12, 9999), extremes, -extremes]).to(dtype)[:, None]
    identity = make_packed_conv(torch.ones(1, 1, 1, 1, dtype=dtype))
    actual = identity(ImageBatch(values, [(len(values), 1)]), activation=activation).values
    tolerance = 4e-7 if dtype == torch.float32 else 1e-15
    expected = getattr(F, activation)(values.double())
    torch.testing.assert_close(
        actual.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )
