"""Compares nopad with torchvision on every R-CNN that `torchvision.models.get_model` builds."""

from functools import lru_cache

import pytest
import torch
import torchvision

import nopad
from losses import assert_same_training
from models import (
    KEYPOINT_COUNT,
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_reference_model,
    randomize_weights,
)

BUILDERS = torchvision.models.list_models(torchvision.models.detection, include="*rcnn*")
REPRESENTATIVE_BUILDERS = (
    "fasterrcnn_mobilenet_v3_large_fpn",
    "maskrcnn_resnet50_fpn_v2",
    "keypointrcnn_resnet50_fpn",
)
SIZES = [(120, 160), (160, 107)]


def build_model(name, min_size=130):
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        name,
        weights_backbone=None,
        num_classes=4,
        min_size=min_size,
        max_size=200,
        rpn_post_nms_top_n_test=40,
        rpn_score_thresh=0,
        box_detections_per_img=6,
        box_batch_size_per_image=8,
        **({"num_keypoints": KEYPOINT_COUNT} if "keypoint" in name else {}),
    )
    return randomize_weights(model).eval()


build_cached_model = lru_cache(maxsize=1)(build_model)


def get_feature_strides(name):
    return (32, 32, 64) if "mobilenet" in name else (4, 8, 16, 32, 64)


def test_torchvision_has_seven_rcnn_builders():
    assert len(BUILDERS) == 7


@pytest.mark.parametrize("size_divisible", [1, 32])
@pytest.mark.parametrize("name", BUILDERS, scope="module")
def test_detections_match_torchvision(make_detector, name, size_divisible):
    torchvision_model = build_cached_model(name)
    torch.manual_seed(0)  # The images must not depend on whether the model was cached.
    images = make_random_images(SIZES)
    expected = detect_unbatched(
        make_reference_model(torchvision_model, size_divisible, get_feature_strides(name)), images
    )
    with torch.no_grad():
        assert_same_detections(make_detector(torchvision_model, size_divisible)(images), expected)


@pytest.mark.parametrize(
    ("name", "size_divisible"),
    [(name, 1) for name in BUILDERS]
    + [(name, 32) for name in BUILDERS if name in REPRESENTATIVE_BUILDERS],
)
def test_losses_and_gradients_match_torchvision(device, name, size_divisible):
    torchvision_model = build_model(name, min_size=70)
    box_counts = (2, 1)
    assert_same_training(
        torchvision_model,
        box_counts,
        size_divisible,
        device,
        SIZES,
        strides=get_feature_strides(name),
    )


@pytest.mark.parametrize("name", BUILDERS, scope="module")
def test_save_and_load_round_trip_exactly(name, tmp_path):
    model, images = nopad.from_torchvision(build_cached_model(name)), make_random_images(SIZES[:1])
    nopad.save(model, tmp_path / "model.safetensors")
    loaded = nopad.load(tmp_path / "model.safetensors").eval()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(loaded(images), model(images), rtol=0, atol=0)
