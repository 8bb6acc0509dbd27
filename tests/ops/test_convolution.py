"""Ragged convolution and pooling, compared with torch's dense operators on each image."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from nopad import _C, ImageBatch
from roi_inputs import image_sizes, make_random_batch, seeds
from threads import run_with_threads

pytestmark = pytest.mark.kernels


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


# Values on both sides of the SIMD and GEMM block widths, and of Winograd's 8-channel minimum.
channel_counts = st.sampled_from([1, 3, 7, 16, 19, 32, 50, 64, 83, 130])
# Each window is (kernel size, stride, padding).
windows = st.one_of(
    st.tuples(st.just((3, 3)), st.sampled_from([(1, 1), (2, 2)]), integer_pairs(0, 3)),
    st.tuples(st.just((1, 1)), st.sampled_from([(1, 1), (2, 2)]), st.just((0, 0))),
    st.tuples(integer_pairs(1, 7), integer_pairs(1, 3), integer_pairs(0, 3)),
)


def run_conv(batch, weight, bias=None, residual=None, relu=False, **options):
    """Run nopad's `conv2d`. `options` may set stride, padding, dilation and groups."""
    attributes = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1} | options
    attributes |= {"activation": "relu" if relu else "none", "resize_residual": True}
    inputs = [batch, weight, bias, residual]
    return _C.run_node("conv2d", json.dumps(attributes), inputs, check_shapes=False)


def compute_reference(batch, weight, bias=None, residual=None, relu=False, **options):
    """Return the result of `run_conv` as torch computes it in float64 for each image."""
    outputs = []
    for index, image in enumerate(batch):
        output = F.conv2d(image[None].double(), weight.double(), **options)
        if bias is not None:
            output = output + bias[:, None, None]
        if residual is not None:
            output = output + F.interpolate(residual[index][None], output.shape[2:])
        outputs.append(output[0].relu() if relu else output[0])
    return ImageBatch.from_list(outputs)


def assert_matches_reference(batch, weight, bias=None, residual=None, **options):
    """Compare the output, and the gradient of every operand, with the reference."""
    tolerance = 1e-5 if weight.dtype == torch.float32 else 1e-13
    leaves = [batch.values.requires_grad_(), weight.requires_grad_()]
    if bias is not None:
        leaves.append(bias.requires_grad_())
    if residual is not None:
        leaves.append(residual.values.requires_grad_())
    actual = run_conv(batch, weight, bias, residual, **options)
    expected = compute_reference(batch, weight, bias, residual, **options)
    assert actual.sizes == expected.sizes
    grad_output = torch.randn_like(actual.values)
    actual_tensors = [actual.values, *torch.autograd.grad(actual.values, leaves, grad_output)]
    expected_tensors = [
        expected.values,
        *torch.autograd.grad(expected.values, leaves, grad_output.double()),
    ]
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        error = (actual_tensor - expected_tensor).abs().max()
        assert error <= tolerance * max(expected_tensor.abs().max(), 1)


def clamp_sizes(sizes, min_size):
    return [list(map(max, size, min_size)) for size in sizes]


def downscale_sizes(sizes, factor):
    """Return `sizes` divided by `factor` and rounded up."""
    return [[-(-extent // factor) for extent in size] for size in sizes]


@given(
    seed=seeds,
    sizes=image_sizes,
    out_channels=channel_counts,
    in_channels=channel_counts,
    window=windows,
    dtype=st.sampled_from([torch.float32, torch.float64]),
    has_bias=st.booleans(),
    residual_stride=st.sampled_from([None, 1, 2]),
    relu=st.booleans(),
)
def test_conv_output_and_gradients_match_reference(
    device, seed, sizes, out_channels, in_channels, window, dtype, has_bias, residual_stride, relu
):
    torch.manual_seed(seed)
    kernel, stride, padding = window
    sizes = clamp_sizes(sizes, [k - 2 * p for k, p in zip(kernel, padding, strict=True)])
    batch = make_random_batch(sizes, in_channels, device, dtype)
    weight = torch.randn(out_channels, in_channels, *kernel, dtype=dtype).to(device)
    bias = torch.randn(out_channels, dtype=dtype).to(device) if has_bias else None
    residual = None
    if residual_stride:
        output_sizes = compute_reference(batch, weight, stride=stride, padding=padding).sizes
        residual_sizes = downscale_sizes(output_sizes, residual_stride)
        residual = make_random_batch(residual_sizes, out_channels, device, dtype)
    # In float32, rounding could flip the sign of a ReLU input, and with it the gradient.
    relu = relu and dtype == torch.float64
    assert_matches_reference(
        batch, weight, bias, residual, relu=relu, stride=stride, padding=padding
    )


@given(
    seed=seeds,
    sizes=image_sizes,
    dilation=integer_pairs(1, 6),
    residual_stride=st.sampled_from([1, 2]),
)
def test_dilated_winograd_matches_reference(device, seed, sizes, dilation, residual_stride):
    torch.manual_seed(seed)
    batch = make_random_batch([(29, 53), *sizes], 9, device, torch.float64)
    weight = torch.randn(10, 9, 3, 3, dtype=torch.float64).to(device)
    residual_sizes = downscale_sizes(batch.sizes, residual_stride)
    residual = make_random_batch(residual_sizes, 10, device, torch.float64)
    assert_matches_reference(
        batch, weight, residual=residual, relu=True, padding=dilation, dilation=dilation
    )


@given(
    seed=seeds,
    sizes=image_sizes,
    group_shape=st.sampled_from([(1, 1), (1, 1), (2, 1), (4, 4), (3, 5), (24, 16), (40, 33)]),
    groups=st.sampled_from([1, 2, 5, 16, 19]),
    window=st.one_of(windows, st.sampled_from([((k, k), (1, 1), (k // 2,) * 2) for k in (5, 7)])),
    dilation=st.one_of(st.just((1, 1)), integer_pairs(1, 4)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    has_residual=st.booleans(),
)
def test_grouped_depthwise_and_dilated_conv_match_reference(
    device, seed, sizes, group_shape, groups, window, dilation, dtype, has_residual
):
    torch.manual_seed(seed)
    kernel, stride, padding = window
    outputs_per_group, inputs_per_group = group_shape
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    min_size = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    out_channels, in_channels = groups * outputs_per_group, groups * inputs_per_group
    batch = make_random_batch(clamp_sizes(sizes, min_size), in_channels, device, dtype)
    weight = torch.randn(out_channels, inputs_per_group, *kernel, dtype=dtype).to(device)
    bias = torch.randn(out_channels, dtype=dtype).to(device)
    residual = None
    if has_residual:
        output_sizes = compute_reference(batch, weight, **options).sizes
        residual = make_random_batch(output_sizes, out_channels, device, dtype)
    assert_matches_reference(batch, weight, bias, residual, relu=dtype == torch.float64, **options)


@pytest.mark.cpu_only
def test_depthwise_weight_gradient_is_accurate_on_large_constant_input():
    batch = ImageBatch(torch.full((400 * 600, 3), 0.3), [(400, 600)])
    weight = torch.ones(3, 1, 3, 3, requires_grad=True)
    output = run_conv(batch, weight, groups=3).values
    (actual,) = torch.autograd.grad(output, weight, torch.full_like(output, 0.7))
    expected = torch.full_like(weight, 398 * 598 * 0.3 * 0.7)
    torch.testing.assert_close(actual, expected, rtol=5e-7, atol=0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("options", [{"groups": 8}, {"groups": 2}, {"dilation": (2, 2)}])
def test_grouped_and_dilated_conv_do_not_fall_back_to_aten(options):
    batch = make_random_batch([(9, 7), (6, 8)], 8)
    weight = torch.randn(8, 8 // options.get("groups", 1), 3, 3, requires_grad=True)
    with torch.profiler.profile() as profile:
        run_conv(batch, weight, **options).values.sum().backward()
    assert not [event.name for event in profile.events() if event.name.startswith("aten::conv")]


@pytest.mark.parametrize(
    ("weight_shape", "stride", "sizes"),
    [
        ((70, 600, 3, 3), 1, [(9, 14)]),
        ((600, 1100, 1, 1), 1, [(9, 14)]),
        ((20, 200, 3, 3), 2, [(9, 14)]),
        ((16, 16, 3, 3), 1, [(70, 90), (1, 1), (33, 2)]),
        ((5, 3, 7, 7), 2, [(170, 190), (1, 1), (33, 2)]),
    ],
)
def test_conv_with_many_gemm_blocks_matches_reference(device, weight_shape, stride, sizes):
    batch = make_random_batch(sizes, weight_shape[1], device)
    weight = torch.randn(weight_shape).to(device)
    padding = weight_shape[2] // 2
    assert_matches_reference(batch, weight, stride=(stride, stride), padding=(padding, padding))


@pytest.mark.cpu_only
@pytest.mark.parametrize("groups", [1, 5, 40])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (1, 1), (3, 2)])
def test_conv_is_bitwise_invariant_to_batch_and_thread_count(kernel, stride, groups):
    batch = make_random_batch([(31, 45), (5, 3), (62, 17)], 40)
    weight = torch.randn(150 if groups < 40 else 40, 40 // groups, kernel, kernel)
    leaves = [batch.values.requires_grad_(), weight.requires_grad_()]
    options = {"stride": (stride, stride), "padding": (kernel // 2,) * 2, "groups": groups}

    def run_forward_and_backward():
        output = run_conv(batch, weight, **options).values
        return [output, *torch.autograd.grad(output, leaves, output.detach())]

    expected = run_with_threads(1, run_forward_and_backward)
    for thread_count in (2, 16):
        actual = run_with_threads(thread_count, run_forward_and_backward)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    unbatched = [run_conv(batch[[index]], weight, **options).values for index in range(3)]
    assert torch.equal(expected[0], torch.cat(unbatched))


@pytest.mark.parametrize("kernel", [1, 3])
def test_conv_with_relu_propagates_nan_only_within_its_image(device, kernel):
    batch = make_random_batch([(2, 3), (1, 1), (3, 2)], 16, device)
    batch[1][0] = torch.nan
    weight = torch.randn(16, 16, kernel, kernel).to(device)
    output = run_conv(batch, weight, padding=(kernel // 2,) * 2, relu=True)
    assert [image.isnan().float().mean().item() for image in output] == [0, 1, 0]


def test_conv_on_empty_batch_has_zero_weight_gradient(device):
    weight = torch.randn(16, 16, 3, 3).to(device).requires_grad_()
    batch = ImageBatch(torch.empty(0, 16, device=device, requires_grad=True), [])
    output = run_conv(batch, weight, padding=(1, 1))
    assert output.values.shape == (0, 16)
    output.values.sum().backward()
    assert weight.grad is None or not weight.grad.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weight": torch.ones(2, 5, 1, 1)}, "input has 4 channels but weight"),
        ({"weight": torch.ones(2, 4, 9, 1)}, "image 0 of size 3x3 is smaller than the 9x1 kernel"),
        (
            {"weight": torch.ones(3, 2, 1, 1), "groups": 2},
            "groups must be a positive divisor of the 3 output channels, got 2",
        ),
        ({"groups": 0}, "groups must be a positive divisor of the 2 output channels, got 0"),
        ({"bias": torch.ones(3)}, r"bias must be \[2\]"),
        (
            {"residual": ImageBatch(torch.ones(1, 3), [(1, 1)])},
            "residual must have 1 images of 2 channels",
        ),
    ],
)
def test_conv_error_mentions_invalid_argument(overrides, message):
    arguments = {"weight": torch.ones(2, 4, 1, 1)} | overrides
    with pytest.raises(ValueError, match=message):
        run_conv(make_random_batch([(3, 3)], 4), **arguments)


given_pooling_arguments = given(
    seed=seeds,
    sizes=image_sizes,
    channels=channel_counts,
    kernel=integer_pairs(1, 3),
    stride=integer_pairs(1, 3),
)


@given_pooling_arguments
def test_max_pool_in_inference_matches_torch(device, seed, sizes, channels, kernel, stride):
    torch.manual_seed(seed)
    batch = make_random_batch(sizes, channels, device)
    batch.values[torch.rand(batch.values.shape) < 0.01] = torch.nan
    padding, ceil_mode = [size // 2 for size in kernel], seed % 2 == 0
    arguments = (kernel, stride, padding, 1, ceil_mode)
    expected = [F.max_pool2d(image, *arguments) for image in batch]
    torch.testing.assert_close(F.max_pool2d(batch, *arguments).unbind(), expected, equal_nan=True)


@given_pooling_arguments
def test_avg_pool_in_inference_matches_torch(device, seed, sizes, channels, kernel, stride):
    torch.manual_seed(seed)
    batch = make_random_batch(clamp_sizes(sizes, kernel), channels, device)
    padding, ceil_mode = 0, seed % 2 == 0
    arguments = (kernel, stride, padding, ceil_mode)
    expected = [F.avg_pool2d(image, *arguments) for image in batch]
    torch.testing.assert_close(F.avg_pool2d(batch, *arguments).unbind(), expected)


@pytest.mark.parametrize("options", [{}, {"groups": 4}, {"groups": 2}, {"dilation": (2, 1)}])
def test_conv_passes_gradgradcheck(device, options):
    sizes, groups = [(5, 3), (1, 2)], options.get("groups", 1)
    shapes = ((17, 4), (4, 4 // groups, 2, 2), (4,))
    leaves = [torch.randn(shape).double().to(device).requires_grad_() for shape in shapes]

    def run_layer(values, weight, bias):
        batch = ImageBatch(values, sizes)
        output = run_conv(batch, weight, bias, relu=True, stride=(2, 1), padding=(1, 1), **options)
        return output.values

    assert torch.autograd.gradgradcheck(run_layer, leaves, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("options", [{"groups": 4}, {"dilation": (2, 1)}])
def test_grouped_and_dilated_conv_support_forward_mode_ad(device, options):
    batch, tangent = (make_random_batch([(6, 5), (7, 4)], 4, device) for _ in range(2))
    weight = torch.randn(4, 4 // options.get("groups", 1), 3, 3).to(device)

    def run_layer(values):
        return run_conv(batch.with_values(values), weight, **options).values

    expected = compute_reference(tangent, weight, **options).values.float()
    _, actual = torch.func.jvp(run_layer, (batch.values,), (tangent.values,))
    torch.testing.assert_close(actual, expected)
    with forward_ad.dual_level():
        output = run_layer(forward_ad.make_dual(batch.values, tangent.values))
        torch.testing.assert_close(forward_ad.unpack_dual(output).tangent, expected)
