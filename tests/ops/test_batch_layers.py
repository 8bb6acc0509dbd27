"""Compares pooling, padding and resizing with torch applied to each image. On a GPU and in
tests/cuda_on_host, these tests cover the CUDA kernels that process an entire batch."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nopad import _C, ImageBatch
from roi_inputs import image_sizes, make_random_batch, seeds

pytestmark = pytest.mark.kernels

# These counts cover scalar loads, and vector loads within one and across several cache lines.
channel_counts = st.sampled_from([1, 3, 4, 8, 44])


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def run_graph_operator(op, batch, *others, **attributes):
    """Run the single graph operator named `op`."""
    return _C.run_node(op, json.dumps(attributes), [batch, *others])


def make_batch_with_grad(seed, sizes, channels, device, min_size=(1, 1)):
    """Return a float64 batch that requires a gradient, with each size at least `min_size`."""
    torch.manual_seed(seed)
    batch = make_random_batch(
        [list(map(max, size, min_size)) for size in sizes], channels, device, torch.float64
    )
    batch.values.requires_grad_()
    return batch


def assert_matches_per_image(output, batch, layer):
    """Compare `output` and its gradient with `layer` applied to each image of `batch`."""
    # The reference's graph stays on the CPU. torch's backward pass of an in-place write to a view,
    # as in circular padding, fails intermittently when a CUDA thread works on the same graph.
    cpu_batch = batch.detach().to("cpu")
    cpu_batch.values.requires_grad_()
    expected = ImageBatch.from_list([layer(image[None].contiguous())[0] for image in cpu_batch])
    actual = output if isinstance(output, ImageBatch) else ImageBatch.from_list(output)
    assert actual.sizes == expected.sizes
    torch.testing.assert_close(actual.values, expected.values.to(batch.device))
    grad_output = torch.randn_like(actual.values)
    torch.testing.assert_close(
        torch.autograd.grad(actual.values, batch.values, grad_output)[0].cpu(),
        torch.autograd.grad(expected.values, cpu_batch.values, grad_output.cpu())[0],
    )


@given(
    seed=seeds,
    sizes=image_sizes,
    channels=channel_counts,
    kernel=integer_pairs(1, 4),
    stride=integer_pairs(1, 3),
    dilation=integer_pairs(1, 2),
    has_padding=st.booleans(),
    ceil_mode=st.booleans(),
)
def test_max_pool_matches_torch(
    device, seed, sizes, channels, kernel, stride, dilation, has_padding, ceil_mode
):
    batch = make_batch_with_grad(
        seed,
        sizes,
        channels,
        device,
        [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)],
    )
    padding = [size // 2 if has_padding else 0 for size in kernel]
    window = (kernel, stride, padding, dilation, ceil_mode)
    assert_matches_per_image(
        F.max_pool2d(batch, *window), batch, lambda image: F.max_pool2d(image, *window)
    )


@given(
    seed=seeds,
    sizes=image_sizes,
    channels=channel_counts,
    kernel=integer_pairs(1, 4),
    stride=integer_pairs(1, 3),
    has_padding=st.booleans(),
    ceil_mode=st.booleans(),
    count_include_pad=st.booleans(),
    divisor=st.sampled_from([None, None, 3, -1]),
)
def test_avg_pool_matches_torch(
    device,
    seed,
    sizes,
    channels,
    kernel,
    stride,
    has_padding,
    ceil_mode,
    count_include_pad,
    divisor,
):
    batch = make_batch_with_grad(seed, sizes, channels, device, kernel)
    padding = [size // 2 if has_padding else 0 for size in kernel]
    window = (kernel, stride, padding, ceil_mode, count_include_pad, divisor)
    assert_matches_per_image(
        F.avg_pool2d(batch, *window), batch, lambda image: F.avg_pool2d(image, *window)
    )


@given(seed=seeds, sizes=image_sizes, channels=channel_counts, size=integer_pairs(1, 7))
def test_adaptive_avg_pool_matches_torch(device, seed, sizes, channels, size):
    batch = make_batch_with_grad(seed, sizes, channels, device)
    output = run_graph_operator("adaptive_avg_pool2d", batch, output_size=size)
    assert_matches_per_image(output, batch, lambda image: F.adaptive_avg_pool2d(image, size))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@given(
    seed=seeds,
    sizes=image_sizes,
    channels=channel_counts,
    align_corners=st.booleans(),
    target=st.one_of(integer_pairs(1, 30), st.sampled_from([0.5, 0.7, 2.0, 2.5])),
)
def test_interpolate_matches_torch(device, mode, seed, sizes, channels, align_corners, target):
    batch = make_batch_with_grad(seed, sizes, channels, device, (2, 2))
    attributes = (
        {"scale_factor": (target, target)} if isinstance(target, float) else {"size": target}
    )
    attributes["mode"] = mode
    if "nearest" in mode:
        # For float64 input, the precision of torch's source indices depends on the memory format.
        batch = batch.with_values(batch.values.detach().float().requires_grad_())
    else:
        attributes["align_corners"] = align_corners
    assert_matches_per_image(
        run_graph_operator("interpolate", batch, **attributes),
        batch,
        lambda image: F.interpolate(image, **attributes),
    )


@pytest.mark.parametrize("antialias", [False, True])
@given(seed=seeds, sizes=image_sizes)
def test_position_embedding_resize_matches_torch(device, antialias, seed, sizes):
    """The "resized_table" operator resizes a position embedding to each image's size."""
    batch, embedding = make_batch_with_grad(seed, sizes, 1, device, (2, 2)), torch.randn(1, 4, 9, 6)
    output = _C.run_node(
        "resized_table", json.dumps({"antialias": antialias}), [embedding.to(device), batch]
    )
    expected = [
        F.interpolate(embedding, size, mode="bicubic", antialias=antialias)[0]
        for size in batch.sizes
    ]
    torch.testing.assert_close(output.unbind(), expected, check_device=False)


@pytest.mark.parametrize(
    ("mode", "value"),
    [("constant", 0), ("constant", -7), ("reflect", None), ("replicate", None), ("circular", None)],
)
@given(
    seed=seeds, sizes=image_sizes, channels=channel_counts, pad=st.tuples(*[st.integers(-1, 3)] * 4)
)
def test_pad_matches_torch(device, mode, value, seed, sizes, channels, pad):
    batch = make_batch_with_grad(seed, sizes, channels, device, (4, 4))
    if mode == "circular":
        pad = [max(amount, 0) for amount in pad]
    attributes = {"value": value} if value else {}
    output = run_graph_operator("pad", batch, pad=pad, mode=mode, **attributes)
    assert_matches_per_image(output, batch, lambda image: F.pad(image, pad, mode, value))


@pytest.mark.parametrize(("mode", "pad"), [("replicate", [3, 1, 2, 0]), ("circular", [2, 0, 1, 1])])
def test_pad_of_uint8_wider_than_image_matches_torch(device, mode, pad):
    batch = make_random_batch([(1, 3), (7, 2)], 2, device)
    batch = batch.with_values((batch.values > 0).to(torch.uint8))
    expected = [F.pad(image, pad, mode) for image in batch]
    torch.testing.assert_close(F.pad(batch, pad, mode).unbind(), expected)


def test_circular_pad_wraps_several_times(device):
    def pad_circular(image):
        height, width = image.shape[2:]
        return image[:, :, torch.arange(-3, height + 9) % height][
            ..., torch.arange(-5, width + 1) % width
        ]

    batch = make_batch_with_grad(0, [(1, 3), (7, 2)], 4, device)
    assert_matches_per_image(
        run_graph_operator("pad", batch, pad=[5, 1, 3, 9], mode="circular"), batch, pad_circular
    )


@pytest.mark.parametrize(
    ("onnx_mode", "torch_mode", "coordinates"),
    [
        ("onnx_nearest", "nearest", "asymmetric"),
        ("onnx_linear", "bilinear", "half_pixel"),
        ("onnx_cubic", "bicubic", "half_pixel"),
    ],
)
def test_onnx_resize_matches_equivalent_torch_mode(device, onnx_mode, torch_mode, coordinates):
    batch, factors = make_batch_with_grad(0, [(2, 1), (4, 6), (8, 3)], 4, device), (0.5, 4.0)
    attributes = {"coordinates": coordinates, "rounding": "floor", "cubic_coefficient": -0.75}
    output = run_graph_operator(
        "interpolate", batch, mode=onnx_mode, scale_factor=factors, **attributes
    )
    assert_matches_per_image(
        output, batch, lambda image: F.interpolate(image, None, factors, torch_mode)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_upsample_add_and_avg_pool_match_torch(device, dtype):
    fine = make_random_batch([(9, 6), (4, 7)], 16, device).to(dtype)
    coarse = make_random_batch([(5, 3), (2, 4)], 16, device).to(dtype)
    total = torch.ops.nopad.upsample_add(fine.values, [9, 6, 4, 7], coarse.values, [5, 3, 2, 4])
    expected = [
        a + F.interpolate(b[None], a.shape[1:])[0] for a, b in zip(fine, coarse, strict=True)
    ]
    torch.testing.assert_close(fine.with_values(total).unbind(), expected, rtol=0, atol=0)
    pooled = [F.avg_pool2d(image.float(), 3, 2).to(dtype) for image in fine]
    torch.testing.assert_close(F.avg_pool2d(fine, 3, 2).unbind(), pooled)


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish", "silu", "gelu"])
def test_conv_with_fused_activation_matches_torch(device, activation):
    batch, weight = (
        make_random_batch([(9, 6), (4, 7)], 4, device),
        torch.randn(8, 4, 3, 3).to(device),
    )
    output = run_graph_operator("conv2d", batch, weight, padding=(1, 1), activation=activation)
    expected = [getattr(F, activation)(F.conv2d(image, weight, padding=1)) for image in batch]
    torch.testing.assert_close(output.unbind(), expected, rtol=1e-5, atol=1e-5)


def test_resample_mean_of_large_constant_image_is_accurate(device):
    batch = ImageBatch(torch.full((300 * 400 + 4, 1), 0.3, device=device), [(300, 400), (2, 2)])
    adaptive_average = 7  # Filter::kAdaptiveAverage
    mean = torch.ops.nopad.resample(
        batch.values, [300, 400, 2, 2], [1] * 4, adaptive_average, [0.0] * 16
    )
    torch.testing.assert_close(mean, torch.full_like(mean, 0.3), rtol=1e-5, atol=0)


def test_halo_tile_operators_reject_out_of_bounds_tiling():
    # Halo tiles are the overlapping tiles that CUDA convolutions run on. `tiling` is (size, stride,
    # dilation, padding) per axis, the tile count, and each image's tile rows and columns.
    values, axes = torch.ones(6, 2), [2, 2, 1, 0] * 2
    for tiling, message in (
        ([*axes, 1, 1, 2], r"tile_count must be in \[2, \d+\], got 1"),
        ([*axes, 2], "must have 11 values for 1 images, got 9"),
        ([0, *axes[1:], 2, 1, 2], r"size must be in \[1, \d+\], got 0"),
    ):
        with pytest.raises(ValueError, match=message):
            torch.ops.nopad.gather_halo_tiles(values, [2, 3], tiling, 0.0)
    with pytest.raises(ValueError, match="must have 8 rows"):
        torch.ops.nopad.scatter_halo_tiles(
            values, [2, 3], [*axes, 2, 1, 2], None, None, [], 0, False
        )
