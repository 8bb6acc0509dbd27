"""Tests that boxes, masks and keypoints stay aligned with their objects after augmentation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from safetensors.torch import load_file
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import nopad
from commands import data_flags, expand_masks, write_squares
from models import make_small_rcnn
from nopad._data.labels import read_labels
from nopad._training.augmentation import AUGMENTATIONS
from nopad._training.batches import plan_epoch
from nopad._training.config import TrainConfig
from nopad._training.custom_transform import CustomTransform
from nopad._training.dataset import build_training_set
from nopad._training.loader import DetectionDataset

CONFIG = TrainConfig(
    epochs=40,
    batch_size=4,
    batch_pixels=None,
    lr=1.0,
    weight_decay=0,
    schedule="cosine",
    warm_up=10,
    min_size=[150],
    max_size=500,
    augment=[],
    precision="float32",
    seed=0,
)
TRANSFORM = v2.Compose(
    [v2.RandomZoomOut(fill=255, side_range=(1, 2)), v2.RandomRotation((90, 90), expand=True)]
)


def write_two_color_boxes(directory, use_rle):
    """Return a training set whose objects have a red left half and a blue right half.

    The mask covers the red half, and there is a keypoint near the top of each half.
    """
    document = write_squares(directory)
    for index, (image, annotation) in enumerate(
        zip(document["images"], document["annotations"], strict=True)
    ):
        pixels = np.full((90, 140 + 10 * index, 3), 255, np.uint8)
        x, y = 20 + 15 * index, 10 + 8 * index
        pixels[y : y + 36, x : x + 24] = (255, 0, 0)
        pixels[y : y + 36, x + 24 : x + 48] = (0, 0, 255)
        Image.fromarray(pixels).save(directory / image["file_name"])
        image["height"], image["width"] = pixels.shape[:2]
        polygon = [[x, y, x + 24, y, x + 24, y + 36, x, y + 36]]
        (rle,) = coco_mask.frPyObjects(polygon, *pixels.shape[:2])
        annotation["segmentation"] = (
            rle | {"counts": rle["counts"].decode()} if use_rle else polygon
        )
        annotation |= {"bbox": [x, y, 48, 36], "keypoints": [x + 12, y + 8, 2, x + 36, y + 8, 2]}
    annotations = read_labels(data_flags(directory, document)[-1], directory)
    return build_training_set([annotations], ["square"], has_masks=True, has_keypoints=True)


def load_samples(training_set, config, transform=None):
    """Return (augmentation parameters, image, target) for each sample of 8 epochs."""
    dataset = DetectionDataset(
        training_set, transform=transform and CustomTransform(transform, config)
    )
    plans = (
        plan_epoch([image.size for image in training_set.images], config, epoch, rank_count=1)
        for epoch in range(8)
    )
    samples = [sample for plan in plans for (batch,) in plan for sample in batch]
    return [(sample, *dataset[sample]) for sample in samples]


@pytest.mark.parametrize("use_rle", [False, True])
@pytest.mark.parametrize("augmentation", [*AUGMENTATIONS, "custom", "all", "all in tiles"])
def test_augmented_targets_align_with_objects(tmp_path, augmentation, use_rle):
    training_set = write_two_color_boxes(tmp_path, use_rle)
    augment = [
        option
        for option in AUGMENTATIONS
        if option == augmentation or augmentation.startswith("all")
    ]
    config = replace(
        CONFIG,
        augment=augment,
        has_transform=augmentation == "custom",
        tile=80 if "tiles" in augmentation else None,
    )
    samples = load_samples(training_set, config, TRANSFORM if augmentation == "custom" else None)
    assert len({image.numpy().tobytes() for _, image, _ in samples}) > len(training_set.images)
    uncropped_count = 0
    for _, image, target in samples:
        red, green, blue = image.float()
        is_red, is_blue = (
            channel - green > 0.5 * (channel - green).max().clamp(min=60) for channel in (red, blue)
        )
        masks = expand_masks(target, image.shape[1:]).bool()
        for box, mask, keypoints in zip(target["boxes"], masks, target["keypoints"], strict=True):
            x1, y1, x2, y2 = box.round().int().tolist()
            box_interior = (slice(y1 + 2, y2 - 2), slice(x1 + 2, x2 - 2))
            is_redder = (red > blue)[box_interior]
            assert (green < red.maximum(blue) - 30)[box_interior].all()
            assert (mask[box_interior] != is_redder).sum() <= 2 * max(x2 - x1, y2 - y1)
            if len(masks) == 1 and "mosaic" not in augment:
                assert (masks_to_boxes((is_red | is_blue)[None]) - box).abs().max() <= 2.5
            if not ((keypoints[:, :2] > box[:2] + 2) & (keypoints[:, :2] < box[2:] - 2)).all():
                continue
            uncropped_count += 1
            is_red_at_keypoints = {
                bool((red > blue)[y, x]) for x, y in keypoints[:, :2].int().tolist()
            }
            assert is_red_at_keypoints == {True, False}
            if not {"crop", "mosaic"} & set(augment):  # the keypoints stay in clockwise order
                (dx0, dy0), (dx1, dy1) = keypoints[:, :2] - (box[:2] + box[2:]) / 2
                assert dx0 * dy1 - dy0 * dx1 > 0
    assert uncropped_count > 10


def test_mosaics_cover_output_and_stop_in_last_epochs():
    sizes = [(90, 140), (300, 20), (5, 7)] * 9
    config = replace(CONFIG, augment=["mosaic", "quarter-turn"])
    mosaic_epoch_samples, late_epoch_samples = (
        [sample for (batch,) in plan_epoch(sizes, config, epoch, rank_count=1) for sample in batch]
        for epoch in (29, 30)  # mosaics stop for the last quarter of the 40 epochs
    )
    assert not any(sample.pieces for sample in late_epoch_samples)
    assert {len(sample.pieces) for sample in mosaic_epoch_samples} == {0, 4}
    for sample in (sample for sample in mosaic_epoch_samples if sample.pieces):
        coverage = np.zeros(sample.size)
        for (y, x), piece in sample.pieces:
            coverage[y : y + piece.size[0], x : x + piece.size[1]] += 1
            assert (np.add(piece.crop_origin, piece.crop_size) <= sizes[piece.index]).all()
        assert (coverage == 1).all()


@pytest.fixture
def train_kwargs(tmp_path):
    torchvision_model = make_small_rcnn(
        stages=(1,), heads=("mask", "keypoint"), norm=torch.nn.BatchNorm2d
    )
    nopad.save(nopad.from_torchvision(torchvision_model), tmp_path / "start")
    annotations = data_flags(tmp_path, write_squares(tmp_path))[-1]
    return {
        "images": tmp_path,
        "annotations": annotations,
        "weights": tmp_path / "start",
        "min_size": 40,
        "epochs": 1,
    }


@pytest.mark.filterwarnings("ignore:.*fork")
def test_custom_transform_is_deterministic_and_required_on_resume(train_kwargs, tmp_path):
    model_paths = [
        nopad.train(**train_kwargs, transform=transform, workers=workers, output=tmp_path / name)
        for name, transform, workers in (("a", TRANSFORM, 0), ("b", TRANSFORM, 2), ("c", None, 0))
    ]
    without_workers, with_workers, untransformed = map(load_file, model_paths)
    torch.testing.assert_close(without_workers, with_workers, rtol=0, atol=0)
    assert not all(map(torch.equal, without_workers.values(), untransformed.values()))
    with pytest.raises(ValueError, match=r"cannot resume.*: the transform"):
        nopad.train(output=tmp_path / "a", resume=True, epochs=2)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda image, target: image, "must return an image"),
        (lambda image, target: (image, target | {"labels": target["labels"][:0]}), "labels"),
        (lambda image, target: (image[:, 1:], target), "masks of the image's size"),
    ],
)
def test_train_rejects_invalid_transform_result(train_kwargs, tmp_path, transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nopad.train(**train_kwargs, transform=transform, output=tmp_path / "run")


def test_freeze_keeps_weights_and_batch_norm_statistics(train_kwargs, tmp_path):
    initial_state = load_file(train_kwargs["weights"])
    trained_state = load_file(
        nopad.train(**train_kwargs | {"epochs": 2}, freeze="body", output=tmp_path / "run")
    )
    changed_modules = {
        key.split(".")[1]
        for key, tensor in initial_state.items()
        if not torch.equal(tensor, trained_state[key])
    }
    assert "fpn" in changed_modules
    assert "body" not in changed_modules
    for modules, message in (
        ("10", "no module '10', but has backbone"),
        (["backbone", "rpn", "roi_heads"], "nothing"),
    ):
        with pytest.raises(ValueError, match=message):
            nopad.train(**train_kwargs, freeze=modules, output=tmp_path / "other")
