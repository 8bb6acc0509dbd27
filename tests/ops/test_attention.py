"""Compares attention and deformable attention with per-image references written in torch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from nopad import TokenBatch, ops
from roi_inputs import seeds
from threads import run_with_threads

pytestmark = pytest.mark.kernels

compute_dtypes = st.sampled_from([torch.float32, torch.float64])
token_counts = st.sampled_from([0, 1, 5, 64, 67, 150])


def make_random_tokens(counts, *shape, dtype=torch.float64, device="cpu"):
    per_image = [torch.randn(count, *shape, dtype=dtype) for count in counts]
    batch = TokenBatch.from_list(per_image).to(device)
    batch.values.requires_grad_()
    return batch


def get_value_tensors(batches):
    return [batch.values for batch in batches]


def assert_close_with_gradients(actual, expected, inputs, tolerance):
    """Compare two outputs and their gradients, with atol = tolerance * max(|expected|, 1)."""
    grad_output = torch.randn_like(expected)

    def get_output_and_gradients(output):
        gradients = torch.autograd.grad(
            output, inputs, grad_output.to(output), materialize_grads=True
        )
        return [tensor.cpu().double() for tensor in (output, *gradients)]

    for result, reference in zip(
        get_output_and_gradients(actual), get_output_and_gradients(expected), strict=True
    ):
        scale = max(reference.abs().max().item(), 1) if reference.numel() else 1
        torch.testing.assert_close(result, reference, rtol=0, atol=tolerance * scale)


def compute_reference_attention(query, key, value, heads, scale, bias=None):
    results = []
    for image, tensors in enumerate(zip(query, key, value, strict=True)):
        q, k, v = (x.double().unflatten(1, (heads, -1)).transpose(0, 1) for x in tensors)
        scores = q @ k.mT * scale + (0 if bias is None else bias[image % len(bias)])
        results.append((scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
    return torch.cat(results)


def compute_torch_attention(query, key, value, heads):
    """Call `scaled_dot_product_attention` per image, in the inputs' dtype and on their device.

    `head_dim` is zero-padded to a multiple of 8, so that torch selects its fused CUDA kernel.
    """
    results, head_dim = [], query.values.shape[1] // heads
    for tensors in zip(query, key, value, strict=True):
        padded = (F.pad(x.unflatten(1, (heads, head_dim)), (0, -head_dim % 8)) for x in tensors)
        q, k, v = (x.transpose(0, 1)[None] for x in padded)
        output = F.scaled_dot_product_attention(q, k, v, scale=head_dim**-0.5)
        results.append(output[0, ..., :head_dim].transpose(0, 1).flatten(1))
    return torch.cat(results)


@example(seed=0, query_key_counts=[(150, 1), (64, 67)], heads=2, head_dim=7, dtype=torch.float32)
@example(
    seed=0, query_key_counts=[(5, 0), (0, 1), (150, 1)], heads=2, head_dim=32, dtype=torch.float32
)
@example(seed=0, query_key_counts=[(64, 1)], heads=1, head_dim=40, dtype=torch.float32)
@given(
    seed=seeds,
    query_key_counts=st.lists(st.tuples(token_counts, token_counts), min_size=1, max_size=3),
    heads=st.integers(1, 3),
    head_dim=st.sampled_from([1, 7, 32, 40]),
    dtype=compute_dtypes,
)
def test_attention_matches_reference(device, seed, query_key_counts, heads, head_dim, dtype):
    torch.manual_seed(seed)
    query_counts, key_counts = zip(*query_key_counts, strict=True)
    qkv = [
        make_random_tokens(counts, heads * head_dim, dtype=dtype, device=device)
        for counts in (query_counts, key_counts, key_counts)
    ]
    actual = ops.attention(*qkv, heads)
    assert actual.offsets == qkv[0].offsets
    is_varlen = len(set(query_key_counts)) > 1 and 0 not in query_counts + key_counts
    uses_fused_kernel = device.type == "cuda" and (is_varlen or head_dim % 8 == 0)
    if uses_fused_kernel and dtype == torch.float32 and 1 in key_counts:
        # With one key, the exact key gradient is 0, and the cancellation error of torch's fused
        # CUDA kernel exceeds the tolerance. The reference must use the same kernel.
        expected = compute_torch_attention(*qkv, heads)
    else:
        expected = compute_reference_attention(*qkv, heads, head_dim**-0.5)
    assert_close_with_gradients(
        actual.values, expected, get_value_tensors(qkv), 5e-6 if dtype == torch.float32 else 1e-13
    )


@pytest.mark.parametrize(("bias_count", "bias_heads"), [(1, 1), (1, 2), (3, 2)])
def test_attention_with_bias_matches_reference(device, bias_count, bias_heads):
    qkv = [make_random_tokens([count] * 3, 16, device=device) for count in (70, 90, 90)]
    bias = torch.randn(bias_count, bias_heads, 70, 90, dtype=torch.float64)
    bias[..., :30, :66] = -torch.inf  # The mask covers more than one block of 64 keys.
    bias[..., 40, :] = -1e30  # A bias that is equal for all keys masks nothing.
    bias = bias.to(device).requires_grad_()
    actual = ops.attention(*qkv, 2, scale=0.3, bias=bias).values
    assert_close_with_gradients(
        actual,
        compute_reference_attention(*qkv, 2, 0.3, bias),
        [bias, *get_value_tensors(qkv)],
        1e-13,
    )


@pytest.mark.parametrize("key_scale", [0, 1, 30])
def test_attention_on_long_sequences_matches_reference(device, key_scale):
    """With key_scale 0 all keys are equal; with 30 almost every softmax weight underflows."""
    qkv = [
        make_random_tokens([1050, 850], 64, dtype=torch.float32, device=device) for _ in range(3)
    ]
    qkv[1].values.data.mul_(key_scale).add_(1)
    assert_close_with_gradients(
        ops.attention(*qkv, 2).values,
        compute_reference_attention(*qkv, 2, 32**-0.5),
        get_value_tensors(qkv),
        2e-6 * (1 + key_scale),
    )


def test_attention_nan_affects_only_its_image(device):
    qkv = [
        make_random_tokens([3, 4], 8, dtype=torch.float32, device=device).detach() for _ in range(3)
    ]
    qkv[1].values[1, 0] = torch.nan
    assert [output.isnan().all().item() for output in ops.attention(*qkv, 1)] == [True, False]


def test_attention_dropout_is_random_and_preserves_mean(device):
    query, key = (
        make_random_tokens(counts, 8, device=device) for counts in ([50, 0, 70], [400, 3, 500])
    )
    value = key.with_values(torch.ones_like(key.values))
    first, second = (ops.attention(query, key, value, 2, dropout=0.5).values for _ in range(2))
    assert not torch.equal(first, second)
    assert first.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.cpu_only
def test_attention_memory_is_linear_in_token_count():
    """A full score matrix for 12,000 tokens would take 576 MB."""
    code = """
import resource, torch, nopad
def measure_peak_kib(count):
    tokens = nopad.TokenBatch(torch.randn(count, 8, requires_grad=True), [0, count])
    nopad.ops.attention(tokens, tokens, tokens, 1).values.sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
baseline = measure_peak_kib(100)
assert measure_peak_kib(12_000) - baseline < 50_000
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def compute_reference_deformable(value, level_sizes, locations, weights, points):
    results = []
    for tokens, sizes, image_locations, image_weights in zip(
        value, level_sizes, locations, weights, strict=True
    ):
        samples, heads = [], image_locations.shape[1]
        levels = tokens.double().split([height * width for height, width in sizes])
        for level, size, grid in zip(
            levels, sizes, image_locations.double().split(points, 2), strict=True
        ):
            features = level.T.reshape(heads, -1, *size)
            samples.append(
                F.grid_sample(features, 2 * grid.transpose(0, 1) - 1, align_corners=False)
            )
        results.append(
            torch.einsum("hdqp,qhp->qhd", torch.cat(samples, 3), image_weights.double()).flatten(1)
        )
    return torch.cat(results)


def make_deformable_inputs(level_sizes, query_counts, heads, head_dim, points, **options):
    value = make_random_tokens(
        [sum(h * w for h, w in sizes) for sizes in level_sizes], heads * head_dim, **options
    )
    locations = make_random_tokens(query_counts, heads, sum(points), 2, **options)
    locations.values.data.uniform_(-0.3, 1.3)
    return (
        value,
        level_sizes,
        locations,
        make_random_tokens(query_counts, heads, sum(points), **options),
        points,
    )


@given(
    seed=seeds,
    query_counts=st.lists(st.sampled_from([0, 1, 9, 70]), min_size=1, max_size=3),
    points=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    heads=st.integers(1, 2),
    head_dim=st.sampled_from([1, 19, 32, 72]),
    dtype=compute_dtypes,
)
def test_deformable_attention_matches_reference(
    device, seed, query_counts, points, heads, head_dim, dtype
):
    torch.manual_seed(seed)
    sizes = [
        [tuple(size) for size in torch.randint(1, 7, (len(points), 2)).tolist()]
        for _ in query_counts
    ]
    inputs = make_deformable_inputs(
        sizes, query_counts, heads, head_dim, points, dtype=dtype, device=device
    )
    leaves = [argument.values for argument in inputs if isinstance(argument, TokenBatch)]
    actual = ops.deformable_attention(*inputs).values
    assert_close_with_gradients(
        actual,
        compute_reference_deformable(*inputs),
        leaves,
        5e-6 if dtype == torch.float32 else 1e-13,
    )


def test_deformable_attention_samples_zero_at_non_finite_and_huge_locations(device):
    value, sizes, locations, weights, points = make_deformable_inputs(
        [[(4, 5), (2, 3)]], [6], 2, 4, [2, 2], device=device
    )
    outside_locations = locations.detach().clone()
    outside_locations.values[0] = 5
    locations.values.data[0, :, :, 0] = torch.tensor([torch.nan, torch.inf, -1e30, 1e30])
    # Passing [queries, heads, levels, points, ...] also covers the form without `points`.
    by_level = (
        batch.with_values(batch.values.unflatten(2, (2, 2))) for batch in (locations, weights)
    )
    actual = ops.deformable_attention(value, sizes, *by_level).values
    assert_close_with_gradients(
        actual,
        compute_reference_deformable(value, sizes, outside_locations, weights, points),
        [value.values, weights.values],
        1e-13,
    )


def make_operator_cases(device, dtype, token_count=5):
    """Return each operator's name mapped to a function and its TokenBatch arguments."""
    qkv = [
        make_random_tokens(counts, 6, dtype=dtype, device=device)
        for counts in ([2, token_count], [4, token_count], [4, token_count])
    ]
    value, sizes, *sampling, points = make_deformable_inputs(
        [[(2, 3), (1, 1)], [(3, 2), (2, 2)]],
        [2, token_count],
        2,
        3,
        [2, 1],
        dtype=dtype,
        device=device,
    )
    return {
        "attention": (lambda *args: ops.attention(*args, 2), qkv),
        "deformable": (
            lambda value, *args: ops.deformable_attention(value, sizes, *args, points),
            [value, *sampling],
        ),
    }


@pytest.mark.parametrize("name", ["attention", "deformable"])
def test_attention_operators_pass_gradcheck(device, name):
    function, batches = make_operator_cases(device, torch.float64)[name]

    def call_on_values(*values):
        return function(*map(TokenBatch.with_values, batches, values)).values

    assert torch.autograd.gradcheck(call_on_values, get_value_tensors(batches))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["attention", "deformable"])
def test_attention_operators_in_half_precision_keep_dtype(device, name, dtype):
    function, batches = make_operator_cases(device, dtype)[name]
    actual = function(*batches).values
    expected = function(*(batch.to(torch.float64) for batch in batches)).values
    assert actual.dtype == dtype
    assert_close_with_gradients(
        actual, expected, get_value_tensors(batches), 4 * torch.finfo(dtype).eps
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["attention", "deformable"])
def test_attention_operators_are_bitwise_invariant_to_thread_count(name):
    function, batches = make_operator_cases("cpu", torch.float32, token_count=700)[name]

    def run():
        actual = function(*batches).values
        return [actual, *torch.autograd.grad(actual, get_value_tensors(batches), actual)]

    results = [run_with_threads(count, run) for count in (1, 2, 5)]
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_deformable_attention_gradient_is_deterministic(device):
    function, batches = make_operator_cases(device, torch.float32, token_count=300)["deformable"]
    gradients = [
        torch.autograd.grad(function(*batches).values.sum(), batches[0].values) for _ in range(2)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.cpu_only
def test_attention_errors_mention_invalid_argument():
    a, b = make_random_tokens([2, 3], 6), make_random_tokens([5], 6)
    value, sizes, locations, weights, points = make_deformable_inputs([[(2, 2)]], [3], 2, 3, [2])
    for call, message in (
        (
            lambda: ops.attention(a, a, a, 4),
            r"channels \(6\) must be a positive multiple of heads \(4\)",
        ),
        (lambda: ops.attention(a, b, b, 2), "query has 2 images but key has 1"),
        (lambda: ops.attention(a, a, b, 2), "key and value must have the same offsets"),
        (lambda: ops.attention(a.values, a, a, 2), "query must be a TokenBatch"),
        (lambda: ops.attention(a, a, a, 2, bias=torch.ones(1, 1, 2, 2)), "image 1 has 3 queries"),
        (
            lambda: ops.deformable_attention(value, [[(2, 3)]], locations, weights, points),
            "level_sizes",
        ),
        (
            lambda: ops.deformable_attention(value, sizes, locations, weights, [3]),
            "but locations has 2",
        ),
        (lambda: ops.deformable_attention(value, sizes, locations, weights), "levels, points, 2"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
