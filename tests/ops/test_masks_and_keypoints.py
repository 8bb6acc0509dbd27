"""The mask and keypoint kernels, compared with torchvision on each image."""

from itertools import accumulate, chain

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torchvision.models.detection import roi_heads

import nopad
from roi_inputs import image_sizes, make_random_boxes, seeds

pytestmark = pytest.mark.kernels

MASK_SIZE = 5


@given(seed=seeds, sizes=image_sizes)
def test_crop_masks_matches_torchvision(device, seed, sizes):
    torch.manual_seed(seed)
    masks = [torch.randint(2, (3, *size), dtype=torch.uint8) for size in sizes]
    resized = torch.randint(2, 60, (len(sizes), 2)).tolist()
    counts = torch.randint(4, (len(sizes),)).tolist()
    boxes = [make_random_boxes(n, *size).double() for n, size in zip(counts, resized, strict=True)]
    matches = [torch.randint(3, (count,)) for count in counts]
    actual = torch.ops.nopad.crop_masks(
        [image_masks.to(device) for image_masks in masks],
        list(chain(*resized)),
        torch.cat(boxes).to(device),
        list(accumulate(counts, initial=0)),
        torch.cat([indices + 3 * image for image, indices in enumerate(matches)]).to(device),
        MASK_SIZE,
    )
    expected = []
    for i, size in enumerate(resized):
        resized_masks = F.interpolate(masks[i][None].float(), size)[0]
        crops = roi_heads.project_masks_on_boxes(resized_masks, boxes[i], matches[i], MASK_SIZE)
        expected.append(crops)
    torch.testing.assert_close(actual.cpu(), torch.cat(expected))


@given(seed=seeds, sizes=image_sizes)
def test_paste_masks_matches_torchvision(device, seed, sizes):
    torch.manual_seed(seed)
    for size in sizes:
        masks = torch.rand(3, 1, 6, 6).double()
        boxes = make_random_boxes(3, *size, overhang=0).double()
        actual = nopad.ops.paste_masks(masks.to(device), boxes.to(device), size)
        torch.testing.assert_close(actual.cpu(), roi_heads.paste_masks_in_image(masks, boxes, size))


@given(seed=seeds)
def test_decode_keypoints_matches_torchvision(device, seed):
    torch.manual_seed(seed)
    heatmaps, boxes = torch.randn(4, 3, 8, 8).double(), make_random_boxes(4, 50, 70).double()
    actual = torch.ops.nopad.decode_keypoints(heatmaps.to(device), boxes.to(device)).cpu().float()
    keypoints, scores = roi_heads.heatmaps_to_keypoints(heatmaps, boxes)
    torch.testing.assert_close(actual, torch.cat([keypoints[..., :2], scores[..., None]], 2))


@given(seed=seeds, sizes=image_sizes)
def test_crop_masks_of_stored_crops_matches_full_size_masks(device, seed, sizes):
    """A window is (offset, top, left, height, width): the only stored rectangle of a mask."""
    torch.manual_seed(seed)
    full_masks, flat_masks, windows = [], [], []
    for height, width in sizes:
        full_masks.append(torch.zeros(2, height, width, dtype=torch.uint8))
        patches = []
        for mask in full_masks[-1]:
            top, bottom = sorted(torch.randint(height + 1, (2,)).tolist())
            left, right = sorted(torch.randint(width + 1, (2,)).tolist())
            windows.append([sum(map(len, patches)), top, left, bottom - top, right - left])
            patches.append(mask[top:bottom, left:right].random_(2).flatten())
        flat_masks.append(torch.cat(patches))
    offsets = list(range(0, 2 * len(sizes) + 1, 2))  # Each image has two masks and two boxes.
    boxes = torch.cat([make_random_boxes(2, *size) for size in sizes]).to(device)
    matches = torch.arange(offsets[-1], device=device)

    def crop_masks(masks, *window_arguments):
        masks = [image_masks.to(device) for image_masks in masks]
        return torch.ops.nopad.crop_masks(
            masks, list(chain(*sizes)), boxes, offsets, matches, MASK_SIZE, *window_arguments
        )

    windows = torch.tensor(windows, device=device)
    assert torch.equal(crop_masks(flat_masks, windows, offsets), crop_masks(full_masks))
    for invalid_offset in (-1, 2**62):
        windows[:, 0] = invalid_offset
        assert not crop_masks(flat_masks, windows, offsets).any()
