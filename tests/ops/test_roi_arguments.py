"""The argument types that the four ROI operators accept, and their errors for invalid ones."""

from math import nan

import pytest
import torch
import torchvision

from nopad import BoxBatch, ImageBatch, ops
from roi_inputs import FLOAT_DTYPES, ROI_OPERATORS, make_random_batch, make_random_boxes


@pytest.fixture(params=ROI_OPERATORS)
def operator(request):
    return getattr(ops, request.param)


@pytest.fixture
def features(device):
    return torch.randn(2, 8, 9, 11).to(device)


def make_indexed_boxes(image_indices, device):
    """Return [K, 5] boxes with the image index in column 0."""
    column = torch.tensor(image_indices, dtype=torch.float32)[:, None]
    boxes = make_random_boxes(len(image_indices), 9, 11, min_size=1)
    return torch.cat([column, boxes], dim=1).to(device)


def test_roi_preserves_row_order_of_unsorted_image_indices(operator, features, device):
    boxes = make_indexed_boxes([1, 0, 1], device)
    reference = getattr(torchvision.ops, operator.__name__)
    expected = reference(features.cpu(), boxes.cpu(), 2)
    torch.testing.assert_close(operator(features, boxes, 2).cpu(), expected)

    grad_output = torch.randn_like(operator(features.requires_grad_(), boxes, 2))
    order = [1, 0, 2]
    unsorted_grad = torch.autograd.grad(operator(features, boxes, 2), features, grad_output)
    sorted_grad = torch.autograd.grad(
        operator(features, boxes[order], 2), features, grad_output[order]
    )
    torch.testing.assert_close(unsorted_grad, sorted_grad, rtol=0, atol=0)


def test_roi_output_is_equal_for_all_input_and_box_types(operator, features, device):
    boxes = make_indexed_boxes([0, 1, 1], device)
    box_list = [boxes[:1, 1:], boxes[1:, 1:]]
    expected = operator(features, boxes, 2)
    for input in (features, ImageBatch.from_list(features)):
        for box_argument in (boxes, box_list, tuple(box_list), BoxBatch.from_list(box_list)):
            torch.testing.assert_close(operator(input, box_argument, 2), expected, rtol=0, atol=0)


@pytest.mark.parametrize("index", [2, -1, 1e8, 0.9, nan])
def test_roi_invalid_image_index_error_mentions_row(operator, features, device, index):
    with pytest.raises(ValueError, match=r"row 1 of boxes has image index .* has 2 images"):
        operator(features, make_indexed_boxes([0, index], device), 2)


@pytest.mark.parametrize("count", [1, 3])
def test_roi_rejects_box_list_of_wrong_length(operator, features, device, count):
    with pytest.raises(ValueError, match=f"boxes has {count} images but input has 2"):
        operator(features, [torch.ones(1, 4, device=device)] * count, 2)


def test_roi_without_boxes_gives_empty_output_and_zero_gradient(operator, features, device):
    empty = torch.tensor([], device=device)
    for boxes in (empty.reshape(0, 5), [], [empty, empty], [empty.reshape(0, 4)] * 2):
        output = operator(features.requires_grad_(), boxes, 2)
        assert output.shape == (0, 2 if "ps_" in operator.__name__ else 8, 2, 2)
        assert not torch.autograd.grad(output.sum(), features)[0].any()


def test_roi_accepts_empty_batch(operator, features):
    for input in (features[:0], ImageBatch.from_list(features)[:0]):
        assert operator(input, [], 1).shape == (0, 8, 1, 1)


@pytest.mark.parametrize(
    ("make_arguments", "error", "message"),
    [
        (lambda x, b: (x[..., :0, :0], b, 2), ValueError, "size 0x0"),
        (lambda x, b: (x, b, 0), ValueError, "output_size must be"),
        (lambda x, b: (x, b, (2, 2, 2)), ValueError, "a height and a width"),
        (lambda x, b: (x[0], b, 2), ValueError, r"input must be \[images, channels"),
        (lambda x, b: (x.long(), b, 2), TypeError, "input must have dtype"),
        (lambda x, b: (list(x), b, 2), TypeError, "input must be .* got list"),
        (lambda x, b: (x, b[:, 1:], 2), ValueError, r"index column must have shape \[\*, 5\]"),
        (lambda x, b: (x, [b, b], 2), ValueError, r"boxes of image 0 must be \[boxes, 4\]"),
        (lambda x, b: (x, b.to("meta"), 2), ValueError, "boxes is on device meta"),
        (lambda x, b: (x, b, 2, nan), ValueError, "spatial_scale must be positive"),
    ],
)
def test_roi_error_mentions_invalid_argument(
    operator, features, device, make_arguments, error, message
):
    with pytest.raises(error, match=message):
        operator(*make_arguments(features, make_indexed_boxes([0], device)))


@pytest.mark.parametrize("name", ["ps_roi_align", "ps_roi_pool"])
def test_ps_roi_rejects_channels_not_divisible_by_bin_count(name, features, device):
    with pytest.raises(ValueError, match="8 channels, which is not a multiple of the 9 bins"):
        getattr(ops, name)(features, make_indexed_boxes([0], device), 3)


# With few boxes, the kernel reads NCHW input without transposing it.
@pytest.mark.parametrize("box_count", [1, 40])
def test_roi_is_bitwise_invariant_to_memory_format(operator, features, device, box_count):
    boxes = make_indexed_boxes([1] * box_count, device)
    grad_output = torch.randn_like(operator(features, boxes, 2))
    formats = {
        "contiguous": lambda x: x.contiguous(),
        "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
        "permuted": lambda x: x.mT.contiguous().mT,
        "channel_slice": lambda x: x.repeat_interleave(2, dim=1)[:, 1::2],
    }
    results = []
    for name, convert in formats.items():
        input = convert(features).detach().requires_grad_()
        output = operator(input, boxes, 2)
        memory_format = torch.channels_last if name == "channels_last" else torch.contiguous_format
        assert output.is_contiguous(memory_format=memory_format)
        results.append((output, torch.autograd.grad(output, input, convert(grad_output))))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


def test_roi_ragged_input_gives_channels_last_output(operator, features, device):
    output = operator(ImageBatch.from_list(features), make_indexed_boxes([0, 1], device), 2)
    assert output.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_roi_accumulates_in_at_least_float32(operator, device, dtype):
    ones = torch.ones(1, 1, 97, 97, dtype=dtype, device=device)
    output = operator(ones, [torch.tensor([[0.0, 0, 96, 96]], device=device)], 1)
    assert output.dtype == dtype
    assert output.item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast_dtype", [torch.float16, torch.bfloat16])
def test_roi_under_autocast_preserves_input_dtype(
    operator, features, device, dtype, autocast_dtype
):
    boxes = make_indexed_boxes([0, 1], device)
    with torch.autocast(device.type, autocast_dtype):
        output = operator(features.to(dtype), boxes, 2)
    torch.testing.assert_close(output, operator(features.to(dtype), boxes, 2), rtol=0, atol=0)


def test_roi_bfloat16_boxes_support_more_than_256_images(operator, device):
    features = torch.arange(300.0, device=device)[:, None, None, None].expand(-1, 1, 3, 3)
    boxes = [torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16, device=device)] * 300
    assert operator(features, boxes, 1).flatten().tolist() == list(range(300))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RoIAlign", (2, 0.5, 2, True)),
        ("RoIPool", (2, 0.5)),
        ("PSRoIAlign", (2, 0.5, 2)),
        ("PSRoIPool", (2, 0.5)),
    ],
)
def test_roi_modules_match_torchvision(features, device, name, arguments):
    module, reference = (getattr(library, name)(*arguments) for library in (ops, torchvision.ops))
    boxes = make_indexed_boxes([1, 0], device)
    expected = reference(features.cpu(), boxes.cpu())
    torch.testing.assert_close(module(features, boxes).cpu(), expected)
    assert repr(module) == repr(reference)


def test_roi_pool_rejects_sizes_and_offsets_that_mismatch_tensors(device):
    batch = make_random_batch([(3, 4)], 2, device)
    boxes = torch.ones(1, 4, device=device)
    with pytest.raises(ValueError, match=r"sizes \[4x4\] have 16 pixels but input has 12"):
        torch.ops.nopad.roi_pool(batch.values, [4, 4], False, boxes, [0, 1], [1, 1], 1.0)
    with pytest.raises(ValueError, match=r"box_offsets must be non-decreasing from 0 to .*, 1"):
        torch.ops.nopad.roi_pool(batch.values, [3, 4], False, boxes, [0, 2], [1, 1], 1.0)
