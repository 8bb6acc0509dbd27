"""Tests of the ragged containers ImageBatch, BoxBatch and TokenBatch."""

import pickle

import pytest
import torch
from hypothesis import given

from nopad import BoxBatch, ImageBatch, TokenBatch
from roi_inputs import image_sizes, make_random_batch


def test_image_batch_packs_images_in_row_major_order():
    images = [torch.arange(12).reshape(2, 3, 2), torch.tensor([[[20]], [[30]]])]
    batch = ImageBatch.from_list(images)
    assert batch.values.tolist() == [[0, 6], [1, 7], [2, 8], [3, 9], [4, 10], [5, 11], [20, 30]]
    assert (batch.sizes, batch.offsets, len(batch)) == (((3, 2), (1, 1)), (0, 6, 7), 2)
    assert repr(batch) == "ImageBatch(sizes=[3x2, 1x1], channels=2, dtype=int64, device=cpu)"


@given(sizes=image_sizes)
def test_image_batch_round_trips_keep_images(device, sizes):
    images = [torch.randn(2, *size).to(device) for size in sizes]
    batch = ImageBatch.from_list(images)
    # The padding value is 7.
    padded = batch.to_padded(7)
    assert (padded == 7).sum() == padded.numel() - batch.values.numel()
    for copy in (
        batch,
        ImageBatch.from_padded(padded, sizes),
        ImageBatch.cat([batch[:1], ImageBatch.from_list([]), batch[1:]]),
        batch[::-1][::-1],
        batch.to(torch.float64).to(torch.float32),
        pickle.loads(pickle.dumps(batch)),
    ):
        torch.testing.assert_close(copy.unbind(), images, rtol=0, atol=0)
        torch.testing.assert_close(copy[-1], images[-1], rtol=0, atol=0)


def test_image_batch_indexing_returns_views():
    batch = make_random_batch([(2, 3), (1, 4), (2, 2)], 1)
    batch[0].fill_(1)
    batch.unbind()[1].fill_(2)
    batch[2:].values.fill_(3)
    assert batch.values.flatten().tolist() == [1] * 6 + [2] * 4 + [3] * 4


def test_image_batch_methods_pass_gradcheck():
    def round_trip(image_a, image_b):
        batch = ImageBatch.cat(
            [ImageBatch.from_list([image_a, image_b])[[1, 0, 1]], ImageBatch.from_list([image_a])]
        )
        return ImageBatch.from_padded(batch.to_padded(), batch.sizes).values, batch[1]

    images = [
        torch.randn(2, *size, dtype=torch.float64, requires_grad=True) for size in ((2, 3), (3, 1))
    ]
    assert torch.autograd.gradcheck(round_trip, images)


def test_box_batch_round_trips_keep_boxes(device):
    boxes_per_image = [torch.rand(count, 4).to(device) for count in (2, 0, 3)]
    batch = BoxBatch.from_list(boxes_per_image)
    assert batch.offsets == (0, 2, 2, 5)
    assert repr(batch) == f"BoxBatch(counts=[2, 0, 3], dtype=float32, device={device})"
    for copy in (
        BoxBatch.from_padded(batch.to_padded(-1), [2, 0, 3]),
        BoxBatch.cat([batch[:2], batch[[2]]]),
        batch.to(torch.bfloat16),
    ):
        torch.testing.assert_close(copy.unbind(), boxes_per_image, rtol=0, atol=0)
    assert BoxBatch.from_list([torch.ones(1, 4, dtype=torch.int64)]).dtype == torch.float32


@pytest.mark.parametrize("batch_type", [ImageBatch, BoxBatch])
def test_empty_batch_supports_unbind_padding_and_slicing(batch_type):
    batch = batch_type.from_list([])
    assert (len(batch), batch.unbind(), len(batch.to_padded()), len(batch[:])) == (0, [], 0, 0)


def test_pin_memory_pins_values(device, monkeypatch):
    batch = make_random_batch([(2, 3)], 1)
    if device.type == "cuda":
        assert batch.pin_memory().values.is_pinned()
    else:  # Pinned memory requires a GPU.
        pinned = batch.values.clone()
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pinned)
        assert batch.pin_memory().values is pinned


IMAGE = torch.ones(3, 2, 2)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: ImageBatch.from_list([IMAGE, IMAGE[0]]),
            ValueError,
            r"image 1 must be \[channels",
        ),
        (lambda: ImageBatch.from_list([IMAGE, IMAGE[:1]]), ValueError, "image 1 has 1 channels"),
        (lambda: ImageBatch.from_list([IMAGE, IMAGE.byte()]), TypeError, "image 1 has dtype"),
        (
            lambda: ImageBatch.from_list([IMAGE, IMAGE.to("meta")]),
            ValueError,
            "image 1 is on device meta",
        ),
        (lambda: ImageBatch.from_list([IMAGE.numpy()]), TypeError, "item 0 must be a tensor"),
        (
            lambda: ImageBatch(torch.ones(5, 3), [(2, 3)]),
            ValueError,
            "have 6 pixels but values has 5 rows",
        ),
        (lambda: ImageBatch(torch.ones(6, 3), [(-2, -3)]), ValueError, "image 0 has size -2x-3"),
        (
            lambda: ImageBatch.from_padded(IMAGE[None], [(3, 2)]),
            ValueError,
            "image 0 of size 3x2 exceeds the padded shape",
        ),
        (
            lambda: ImageBatch.from_list([IMAGE])[1],
            IndexError,
            "index 1 is out of range for a batch of 1",
        ),
        (lambda: ImageBatch.from_list([IMAGE])[:, 0], TypeError, "indexed by image"),
        (
            lambda: BoxBatch.from_padded(torch.ones(1, 2, 4), [3]),
            ValueError,
            r"counts\[0\] must be in \[0, 2\], got 3",
        ),
        (lambda: BoxBatch(torch.ones(2, 5), [0, 2]), ValueError, r"must be \[boxes, 4\]"),
        (
            lambda: BoxBatch(torch.ones(2, 4), [0, 3, 2]),
            ValueError,
            "offsets must be non-decreasing",
        ),
    ],
)
def test_invalid_input_raises_descriptive_error(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_token_batch_round_trips_and_rejects_invalid_input(device):
    tokens_per_image = [torch.randn(count, 2, 3, device=device) for count in (2, 0, 4)]
    batch = TokenBatch.from_list(tokens_per_image)
    assert (len(batch), batch.offsets) == (3, (0, 2, 2, 6))
    assert repr(batch).startswith("TokenBatch(counts=[2, 0, 4], channels=[2, 3], dtype=float32")
    padded = batch.to_padded(7)
    torch.testing.assert_close(
        padded, torch.nn.utils.rnn.pad_sequence(tokens_per_image, batch_first=True, padding_value=7)
    )
    torch.testing.assert_close(list(TokenBatch.from_padded(padded, [2, 0, 4])), tokens_per_image)
    torch.testing.assert_close(
        list(TokenBatch.cat([batch[[2, 0]], batch[1:2]])), [tokens_per_image[i] for i in (2, 0, 1)]
    )
    with pytest.raises(ValueError, match="tokens of image 1 must be"):
        TokenBatch.from_list([tokens_per_image[0], tokens_per_image[2][:, 0]])
    with pytest.raises(ValueError, match="offsets must be non-decreasing"):
        TokenBatch(batch.values, [0, 7])
