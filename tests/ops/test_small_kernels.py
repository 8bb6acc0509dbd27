"""Compares the channel scaling, layer norm and transpose kernels with torch."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nopad import _C, ImageBatch
from roi_inputs import seeds

pytestmark = pytest.mark.kernels


@given(
    seed=seeds,
    counts=st.lists(st.sampled_from([0, 1, 5, 64, 200]), min_size=1, max_size=4),
    channels=st.sampled_from([1, 7, 40, 300]),
)
def test_scale_segments_and_gradients_match_torch(device, seed, counts, channels):
    torch.manual_seed(seed)
    counts = torch.tensor(counts)
    leaves = [
        torch.randn(row_count, channels).to(device).requires_grad_()
        for row_count in (counts.sum(), len(counts))
    ]
    actual = torch.ops.nopad.scale_segments(*leaves, [0, *counts.cumsum(0).tolist()], False)
    expected = leaves[0].double() * leaves[1].double().repeat_interleave(counts.to(device), 0)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, leaves, grad_output)],
        [expected.float(), *torch.autograd.grad(expected, leaves, grad_output.double())],
    )


def test_scale_segments_passes_gradgradcheck(device):
    leaves = [
        torch.randn(row_count, 2).double().to(device).requires_grad_() for row_count in (5, 2)
    ]
    assert torch.autograd.gradgradcheck(
        lambda *tensors: torch.ops.nopad.scale_segments(*tensors, [0, 3, 5], False), leaves
    )


@pytest.mark.cpu_only
@given(
    seed=seeds,
    channels=st.sampled_from([1, 5, 16, 83, 768]),
    mean=st.sampled_from([0, 1e4]),
    std=st.sampled_from([0, 1e-2, 30]),
    is_affine=st.booleans(),
)
def test_layer_norm_inference_matches_torch(seed, channels, mean, std, is_affine):
    torch.manual_seed(seed)
    values = mean + std * torch.randn(300, channels)
    affine = list(torch.randn(2, channels)) if is_affine else []
    attributes = json.dumps({"normalized_shape": [channels], "eps": 1e-5})
    actual = _C.run_node("layer_norm", attributes, [ImageBatch(values, [(15, 20)]), *affine])
    expected = F.layer_norm(
        values.double(), [channels], *(parameter.double() for parameter in affine)
    )
    torch.testing.assert_close(actual.values, expected.float())


@given(shape=st.tuples(st.integers(0, 3), *[st.sampled_from([1, 3, 16, 49, 256, 261, 530])] * 2))
def test_transpose_matrices_matches_torch(device, shape):
    matrices = torch.randn(shape).to(device)
    actual = torch.ops.nopad.transpose_matrices(matrices)
    assert actual.is_contiguous()
    assert torch.equal(actual, matrices.transpose(1, 2))
