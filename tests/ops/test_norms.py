"""Tests batch, group and instance normalization, and sums over segments (ranges of rows)."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nopad import _C, ImageBatch
from roi_inputs import FLOAT_DTYPES, image_sizes, make_random_batch, seeds
from threads import run_with_threads

pytestmark = pytest.mark.kernels

NORMS = {
    "batch": lambda channels: nn.BatchNorm2d(channels),
    "batch, eval": lambda channels: nn.BatchNorm2d(channels).eval(),
    "batch, no affine": lambda channels: nn.BatchNorm2d(channels, 0.1, None, affine=False),
    "group": lambda channels: nn.GroupNorm(2, channels),
    "one group": lambda channels: nn.GroupNorm(1, channels, affine=False),
    "instance": lambda channels: nn.InstanceNorm2d(channels),
    "instance, running stats": lambda channels: nn.InstanceNorm2d(channels, 0.1, 0.3, True, True),
    "instance, eval": lambda channels: nn.InstanceNorm2d(channels, 0.1, 0.3, True, True).eval(),
}


def make_norm(norm_name, channels, dtype=torch.float64):
    norm = NORMS[norm_name](channels).to(dtype)
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return norm


def apply_dense_norm(norm, batch):
    """Apply torch's `norm` to contiguous images. For batch norm, all pixels form one image."""
    if isinstance(norm, nn.BatchNorm2d):
        return norm(batch.values.T.contiguous()[None, :, :, None])[0, :, :, 0].T
    return torch.cat([norm(x[None].contiguous())[0].flatten(1).T.contiguous() for x in batch])


def compute_with_gradients(function, norm, batch, grad_output):
    """Return the output of `function`, and its gradients for `batch` and the parameters."""
    values = batch.values.detach().requires_grad_()
    output = function(batch.with_values(values))
    leaves = [values, *norm.parameters()]
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output))]


def run_ragged_norm(norm, batch, grad_output):
    return compute_with_gradients(lambda x: norm(x).values, norm, batch, grad_output)


def run_reference_norm(norm, batch, grad_output):
    norm = deepcopy(norm).to("cpu", torch.float64)

    def function(x):
        # torch's instance norm computes a wrong result from a channels-last grad_output.
        return apply_dense_norm(norm, x).T.contiguous().T

    return compute_with_gradients(
        function, norm, batch.to("cpu", torch.float64), grad_output.T.contiguous().T
    )


@pytest.mark.parametrize("norm_name", NORMS)
@given(seed=seeds, sizes=image_sizes, channels=st.sampled_from([2, 6, 34, 260]))
def test_norm_matches_torch(device, norm_name, seed, sizes, channels):
    torch.manual_seed(seed)
    sizes = [(height // (1 + channels // 30) + 1, width + 1) for height, width in sizes]
    norm = make_norm(norm_name, channels).to(device)
    batch = make_random_batch(sizes, channels, device, torch.float64) * 3 + 50
    grad_output = torch.randn(batch.values.shape, dtype=torch.float64)
    expected = run_reference_norm(norm, batch, grad_output)
    torch.testing.assert_close(
        run_ragged_norm(norm, batch, grad_output), expected, check_device=False
    )


@pytest.mark.parametrize("norm_name", ["batch", "batch, no affine", "instance, running stats"])
def test_norm_running_statistics_match_torch(device, norm_name):
    norm = make_norm(norm_name, 4).to(device)
    reference = deepcopy(norm)
    for _ in range(2):
        images = torch.randn(3, 4, 9, 8, dtype=torch.float64, device=device) + 2
        norm(ImageBatch.from_list(images))
        reference(images)
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("norm_name", ["batch", "batch, eval", "group", "instance, running stats"])
def test_norm_of_nearly_constant_input_is_accurate(device, norm_name, dtype):
    norm = make_norm(norm_name, 4, torch.promote_types(dtype, torch.float32)).to(device)
    batch = make_random_batch([(150, 200), (70, 61)], 4, device)
    batch.values[200:-200] = torch.tensor([2.3, 0.7, -1.1, 5.9])
    batch, grad_output = batch.to(dtype), (torch.randn(batch.values.shape) / 10 + 0.3).to(dtype)
    expected, actual = (
        run_reference_norm(norm, batch, grad_output),
        run_ragged_norm(norm, batch, grad_output),
    )
    assert actual[0].dtype == dtype
    for result, expected_result in zip(actual, expected, strict=True):
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-9)
        assert (result.cpu() - expected_result).norm() <= tolerance * expected_result.norm()


@pytest.mark.parametrize("norm_name", ["batch", "batch, eval", "group", "instance"])
def test_norm_passes_gradcheck_and_gradgradcheck(device, norm_name):
    norm = make_norm(norm_name, 4).to(device)
    batch = make_random_batch([(2, 2), (1, 3)], 4, device, torch.float64)
    names = [name for name, _ in norm.named_parameters()]

    def function(values, *parameters):
        state = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(norm, state, (batch.with_values(values),)).values

    leaves = (batch.values.requires_grad_(), *norm.parameters())
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    grad_output = torch.randn_like(batch.values)
    torch.testing.assert_close(
        torch.autograd.grad(function(*leaves), leaves, grad_output, create_graph=False),
        torch.autograd.grad(function(*leaves), leaves, grad_output, create_graph=True),
    )


@pytest.mark.parametrize("norm_name", ["batch", "group", "instance, running stats"])
def test_norm_is_bitwise_invariant_to_thread_count(device, norm_name):
    norm = make_norm(norm_name, 6, torch.float32).to(device)
    batch = make_random_batch([(300, 200), (5, 7), (90, 100)], 6, device)
    grad_output = torch.randn(batch.values.shape)

    def run():
        return [
            *run_ragged_norm(norm, batch, grad_output),
            batch.mean((2, 3)),
            batch.sum((1, 2, 3)),
        ]

    for thread_count in (2, 7):
        torch.testing.assert_close(
            run_with_threads(thread_count, run), run_with_threads(1, run), rtol=0, atol=0
        )


def test_per_image_norm_is_bitwise_independent_of_other_images(device):
    batch = make_random_batch([(9, 11), (90, 100), (1, 2)], 6, device)
    for function in (lambda x: F.group_norm(x, 3), F.instance_norm, lambda x: x.mean((2, 3))):
        for index in range(len(batch)):
            assert torch.equal(function(batch)[index], function(batch[index : index + 1])[0])


@given(seed=seeds, counts=st.lists(st.sampled_from([0, 1, 63, 64, 65, 4097]), max_size=4))
def test_segment_sums_and_gradient_match_index_add(device, seed, counts):
    torch.manual_seed(seed)
    offsets = torch.tensor([0, *counts]).cumsum(0).tolist()
    rows = torch.randn(offsets[-1], 3, device=device, requires_grad=True)
    sums = torch.ops.nopad.segment_sums(rows, offsets, rows.dtype)
    segment_ids = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int64)).to(device)
    torch.testing.assert_close(
        sums, torch.zeros_like(sums).index_add(0, segment_ids, rows.double())
    )
    grad_output = torch.randn_like(sums)
    assert torch.equal(
        torch.autograd.grad(sums, rows, grad_output)[0], grad_output.float()[segment_ids]
    )


def test_group_norm_non_finite_value_affects_only_its_group(device):
    batch = make_random_batch([(9, 9), (9, 9)], 4, device)
    batch.values[100, 3] = torch.inf
    is_nan = torch.stack(list(F.group_norm(batch, 2))).isnan().flatten(2)
    assert is_nan.all(2).tolist() == is_nan.any(2).tolist() == [[0, 0, 0, 0], [0, 0, 1, 1]]


def test_norm_accepts_empty_batch(device):
    batch, norm = make_random_batch([(2, 2)], 4, device)[:0], nn.BatchNorm2d(4, device=device)
    for layer in (norm, nn.GroupNorm(2, 4, device=device), nn.InstanceNorm2d(4)):
        assert layer(batch).values.shape == (0, 4)
    assert norm.running_var.tolist() == [1] * 4
    assert batch.mean((2, 3)).shape == (0, 4)


def test_norm_errors_mention_invalid_argument():
    batch = make_random_batch([(1, 1)], 4)
    for call, message in (
        (lambda: F.group_norm(batch, 3), r"channels \(4\) must be divisible by groups \(3\)"),
        (lambda: nn.GroupNorm(1, 2)(batch), r"weight must be \[4\], got \[2\]"),
        (lambda: nn.BatchNorm2d(3).eval()(batch), r"running_var must be \[4\], got \[3\]"),
        (lambda: F.batch_norm(batch, None, None), "running_var are required in eval mode"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_batch_norm_of_single_pixel_raises_single_value_error():
    with pytest.raises(_C.SingleValueStatisticsError, match="more than one pixel"):
        nn.BatchNorm2d(4)(make_random_batch([(1, 1)], 4))
    assert issubclass(_C.SingleValueStatisticsError, ValueError)


@pytest.mark.cpu_only
def test_norm_and_mean_support_torch_func():
    batch = make_random_batch([(3, 4), (2, 5)], 4, dtype=torch.float64)

    def loss(values):
        x = F.batch_norm(F.group_norm(batch.with_values(values), 2), None, None, training=True)
        return (x * x.mean((2, 3), keepdim=True)).values.sin().sum()

    (expected,) = torch.autograd.grad(loss(batch.values.requires_grad_()), batch.values)
    values = batch.values.detach()
    torch.testing.assert_close(torch.func.grad(loss)(values), expected)
    torch.testing.assert_close(
        torch.func.jvp(loss, (values,), (expected,))[1], expected.square().sum()
    )
