"""Tests `plan_epoch`, and the samples that it schedules.

A plan is a list of steps. Each step has one batch of `AugmentParams` (samples) per rank.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from torchvision.ops import masks_to_boxes

from commands import data_flags, expand_masks, write_squares
from nopad._data.labels import read_labels
from nopad._models.targets import MASK_WINDOWS
from nopad._training.augmentation import AugmentParams
from nopad._training.batches import plan_epoch
from nopad._training.config import TrainConfig
from nopad._training.dataset import build_training_set
from nopad._training.loader import DetectionDataset
from nopad._training.masks import rasterize_masks
from roi_inputs import seeds

CONFIG = TrainConfig(
    epochs=12,
    batch_size=4,
    batch_pixels=None,
    lr=1.0,
    weight_decay=0,
    schedule="cosine",
    warm_up=10,
    min_size=[60, 200],
    max_size=500,
    augment=["flip", "crop"],
    precision="float32",
    seed=0,
)

image_sizes = st.lists(st.tuples(st.integers(1, 900), st.integers(1, 900)), min_size=1, max_size=60)


@given(
    image_sizes=image_sizes,
    rank_count=st.integers(1, 5),
    batch_pixels=st.sampled_from([None, 1, 90_000]),
    seed=seeds,
)
def test_plan_covers_every_image_and_balances_ranks(image_sizes, rank_count, batch_pixels, seed):
    plan = plan_epoch(
        image_sizes,
        replace(CONFIG, batch_pixels=batch_pixels, seed=seed),
        epoch=0,
        rank_count=rank_count,
    )
    indices = [sample.index for step in plan for batch in step for sample in batch]
    assert set(indices) == set(range(len(image_sizes)))
    assert len(indices) < len(image_sizes) + rank_count
    for step in plan:
        pixel_counts = [sum(sample.pixel_count for sample in batch) for batch in step]
        assert min(pixel_counts) > 0
        assert max(pixel_counts) - min(pixel_counts) <= max(
            sample.pixel_count for batch in step for sample in batch
        )
        assert all(
            not batch_pixels or pixel_count <= batch_pixels or len(batch) == 1
            for pixel_count, batch in zip(pixel_counts, step, strict=True)
        )


def test_plan_keeps_rank_imbalance_under_10_percent():
    plan = plan_epoch(torch.randint(300, 900, (800, 2)).tolist(), CONFIG, epoch=0, rank_count=4)
    pixel_counts = torch.tensor(
        [[sum(sample.pixel_count for sample in batch) for batch in step] for step in plan]
    )
    assert pixel_counts.amax(1).sum() < 1.1 * pixel_counts.float().mean(1).sum()


@pytest.mark.parametrize("use_rle", [False, True])
def test_targets_align_with_pixels_after_flip_and_crop(tmp_path, use_rle):
    document = write_squares(tmp_path)
    for image, annotation in zip(document["images"], document["annotations"], strict=True):
        (rle,) = coco_mask.frPyObjects(annotation["segmentation"], image["height"], image["width"])
        if use_rle:
            annotation["segmentation"] = rle | {"counts": rle["counts"].decode()}
    labels = read_labels(data_flags(tmp_path, document)[-1], tmp_path)
    training_set = build_training_set([labels], ["square"], has_masks=True, has_keypoints=True)
    plans = [
        plan_epoch([image.size for image in training_set.images], CONFIG, epoch, rank_count=1)
        for epoch in range(10)
    ]
    samples = [sample for ((batch,),) in plans for sample in batch]
    assert {sample.hflip for sample in samples} == {True, False}
    for sample in samples:
        image, target = DetectionDataset(training_set)[sample]
        if not len(target["boxes"]):
            continue
        is_red, resize_factor = image[1] < 128, sample.size[0] / sample.crop_size[0]
        assert (is_red != expand_masks(target, sample.size)[0]).sum() < 0.05 * is_red.sum()
        assert (masks_to_boxes(is_red[None]) - target["boxes"]).abs().max() <= 2
        left_keypoint, right_keypoint = target["keypoints"][0]
        assert right_keypoint[0] - left_keypoint[0] == pytest.approx(16 * resize_factor, rel=0.02)
        if sample.crop_size == training_set.images[sample.index].size:
            assert left_keypoint[0] - target["boxes"][0, 0] == pytest.approx(
                4 * resize_factor, rel=0.02
            )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.1, 1, 1, 1]),
        ("step", [0.1, 1, 0.1, 0.01]),
        ("cosine", [0.1, 0.5, 0.25, 0.017]),
    ],
)
def test_compute_lr_follows_schedule(schedule, expected):
    config = replace(CONFIG, schedule=schedule)
    actual = [config.compute_lr(epoch, step=0, steps_per_epoch=100) for epoch in (0, 6, 8, 11)]
    assert actual == pytest.approx(expected, abs=1e-3)


@given(seed=seeds, hflip=st.booleans(), density=st.sampled_from([0, 0.01, 0.5]))
def test_rle_resampling_matches_decode_and_resize(seed, hflip, density):
    rng = np.random.default_rng(seed)
    mask = np.asfortranarray(rng.random((40, 50)) < density, np.uint8)
    rle = coco_mask.encode(mask)
    # Odd crop sizes and even output sizes keep the pixel centers off the source pixel edges.
    (y, x), output_size = rng.integers(10, size=2).tolist(), (2 * rng.integers(1, 40, 2)).tolist()
    sample = AugmentParams(
        index=0,
        crop_origin=(y, x),
        crop_size=(29, 37),
        size=tuple(output_size),
        hflip=hflip,
        color_factors=(),
    )
    rasterized = rasterize_masks([rle | {"counts": rle["counts"].decode()}], (40, 50), sample)
    crop = torch.tensor(mask)[None, None, y : y + 29, x : x + 37].double()
    expected = F.interpolate(crop, output_size, mode="nearest-exact")[0].byte()
    actual = expand_masks(dict(zip(("masks", MASK_WINDOWS), rasterized, strict=True)), output_size)
    assert torch.equal(actual, expected.flip(2) if hflip else expected)
