"""Tests tensors of over 2^31 elements. They need 14 GB, so run them with `pytest -m huge`."""

import pytest
import torch

from nopad import ImageBatch, ops
from roi_inputs import ROI_OPERATORS, make_random_boxes

pytestmark = [pytest.mark.huge, pytest.mark.parametrize("name", ROI_OPERATORS)]


@pytest.mark.parametrize("ragged", [True, False])
def test_roi_operator_reads_last_pixels_of_huge_input(device, name, ragged):
    operator, size, channels = getattr(ops, name), 2950, 256
    corner = torch.randn(1, channels, 12, 12, dtype=torch.bfloat16).to(device).requires_grad_()
    boxes = make_random_boxes(5, 8, 8, overhang=0, min_size=1).round().to(device) + 2
    expected = operator(corner, [boxes], 2)
    grad_output = torch.randn_like(expected)

    leaf = corner.new_zeros((size * size, channels) if ragged else (1, channels, size, size))
    assert leaf.numel() > 2**31

    def to_input(values):
        return ImageBatch(values, [(size, size)]) if ragged else values

    to_input(leaf)[0][:, -12:, -12:] = corner[0].detach()
    output = operator(to_input(leaf.requires_grad_()), [boxes + (size - 12)], 2)
    # Large coordinates have less precision, so the sample positions differ slightly.
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.01)
    gradient = to_input(torch.autograd.grad(output, leaf, grad_output)[0])[0]
    expected_gradient = torch.autograd.grad(expected, corner, grad_output)[0][0]
    torch.testing.assert_close(gradient[:, -12:, -12:], expected_gradient, rtol=0.02, atol=0.01)
    assert gradient.count_nonzero() == gradient[:, -12:, -12:].count_nonzero()


def test_roi_operator_writes_last_rows_of_huge_output(device, name):
    operator, count = getattr(ops, name), 172_000
    channels = 256 * 49 if name.startswith("ps_") else 256
    values = torch.randn(16, channels, dtype=torch.bfloat16).to(device).requires_grad_()
    batch = ImageBatch(values, [(4, 4)])
    boxes = torch.full((count, 4), -9.0, device=device)
    boxes[-3:] = make_random_boxes(3, 3, 3, overhang=0, min_size=1).to(device)
    output, expected = operator(batch, [boxes], 7), operator(batch, [boxes[-3:]], 7)
    assert output.numel() > 2**31
    assert torch.equal(output[-3:], expected)
    assert output.count_nonzero() == expected.count_nonzero() > 0
    gradients = [torch.autograd.grad(y, values, y.detach())[0] for y in (output, expected)]
    assert torch.equal(*gradients)
