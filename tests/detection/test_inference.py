"""Batched `from_torchvision` models and `Detector` match torchvision run on single images."""

from itertools import permutations

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import nopad
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_reference_model,
    make_small_rcnn,
    randomize_weights,
)
from nopad import _C, read_image

VARIANTS = {
    "basic": make_small_rcnn,
    "bottleneck with batch norm": lambda: make_small_rcnn("bottleneck", nn.BatchNorm2d),
    "resnext": lambda: make_small_rcnn("resnext"),
    "deep RPN head, FPN with batch norm": lambda: make_small_rcnn(
        fpn={"norm_layer": nn.BatchNorm2d}, rpn_head=RPNHead(24, num_anchors=3, conv_depth=2)
    ),
    "P6 and P7": lambda: make_small_rcnn(fpn={"extra_blocks": LastLevelP6P7(512, 24)}),
    "other anchors and thresholds": lambda: make_small_rcnn(
        stages=(1, 2),
        rpn_anchor_generator=AnchorGenerator(((9, 21), (33, 50), (70, 99)), (0.3, 1.7)),
        rpn_score_thresh=0.4,
        box_score_thresh=0.2,
        box_nms_thresh=0.3,
        bbox_reg_weights=(8, 9, 4, 3),
    ),
    "masks and keypoints": lambda: make_small_rcnn(heads=("mask", "keypoint")),
    "group norm": lambda: make_small_rcnn(
        norm=lambda channels: nn.GroupNorm(4, channels),
        fpn={"norm_layer": lambda channels: nn.GroupNorm(3, channels)},
        box_head=FastRCNNConvFCHead(
            (24, 5, 4), [16], [30, 40], lambda channels: nn.GroupNorm(2, channels)
        ),
    ),
    "fixed size": lambda: make_small_rcnn(fixed_size=(150, 100), image_mean=[0.2, 0.5, 0.1]),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("size_divisible", [1, 32])
def test_detections_match_torchvision(make_detector, variant, size_divisible):
    torchvision_model, images = VARIANTS[variant](), make_random_images()
    expected = detect_unbatched(make_reference_model(torchvision_model, size_divisible), images)
    assert_same_detections(make_detector(torchvision_model, size_divisible)(images), expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("size_divisible", [1, 32])
def test_pretrained_resnet50_detections_match_torchvision(make_detector, size_divisible):
    from commands import SAMPLES  # imported late, since `make gpu-check` may lack its dependencies
    from nopad._training.architectures import build_detector

    pretrained_model = build_detector("fasterrcnn_resnet50_fpn", 4, pretrained=True)
    torchvision_model = torchvision.models.detection.FasterRCNN(
        pretrained_model.backbone, 4, min_size=200, max_size=333, rpn_post_nms_top_n_test=100
    ).eval()
    for head in (torchvision_model.rpn, torchvision_model.roi_heads):
        randomize_weights(head)
    images = [read_image(SAMPLES / name) / 255 for name in ("astronaut.png", "coffee.png")]
    expected = detect_unbatched(make_reference_model(torchvision_model, size_divisible), images)
    with torch.no_grad():
        assert_same_detections(make_detector(torchvision_model, size_divisible)(images), expected)


@pytest.mark.parametrize("size_divisible", [1, 32])
def test_detections_are_invariant_to_batch_composition_and_order(make_detector, size_divisible):
    torchvision_model, images = make_small_rcnn(), make_random_images()[:3]
    expected = detect_unbatched(make_reference_model(torchvision_model, size_divisible), images)
    detect = make_detector(torchvision_model, size_divisible)
    for order in (*permutations(range(3)), (1,), (2, 0), (0, 0, 1, 0)):
        assert_same_detections(detect([images[i] for i in order]), [expected[i] for i in order])


def test_uint8_input_is_divided_by_255(make_detector):
    torchvision_model = make_small_rcnn()
    images = [(image * 255).byte() for image in make_random_images()]
    expected = detect_unbatched(
        make_reference_model(torchvision_model, size_divisible=1), [image / 255 for image in images]
    )
    assert_same_detections(make_detector(torchvision_model)(images), expected)


def test_empty_batch_and_no_proposals_give_empty_results(make_detector):
    detect = make_detector(make_small_rcnn(heads=("mask", "keypoint"), rpn_score_thresh=1.1))
    assert detect([]) == []
    (result,) = detect(make_random_images([(30, 40)]))
    shapes = [list(value.shape) for value in result.values()]
    # The order is boxes, labels, scores, masks, keypoints and keypoints_scores.
    assert shapes == [[0, 4], [0], [0], [0, 1, 30, 40], [0, 5, 3], [0, 5]]


def test_thin_images_are_resized_to_at_least_one_pixel(make_detector):
    sizes = [(1, 3000), (3000, 1), (1, 1)]
    for (height, width), result in zip(
        sizes, make_detector(make_small_rcnn())(make_random_images(sizes)), strict=True
    ):
        assert len(result["boxes"]) > 0
        assert (result["boxes"].cpu() <= torch.tensor([width, height] * 2) + 1e-3).all()


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (torch.rand(1, 9, 9), ValueError, r"must be \[3, height, width\], but have 1 channels"),
        (torch.rand(4, 9, 9), ValueError, "but have 4 channels"),
        (torch.rand(9, 9), ValueError, r"image 0 must be \[channels, height, width\]"),
        (torch.rand(3, 0, 9), ValueError, "image 0 has size 0x9"),
        (torch.ones(3, 9, 9, dtype=torch.int32), TypeError, "uint8 .* or float"),
    ],
)
def test_invalid_image_shape_or_dtype_raises(make_detector, image, error, message):
    with pytest.raises(error, match=message):
        make_detector(make_small_rcnn(stages=(1,)))([image])


def test_nan_pixel_error_mentions_image_index(make_detector):
    images = make_random_images()
    images[2][1, 5, 5] = torch.nan
    with pytest.raises(ValueError, match="image 2 has a NaN or infinite pixel"):
        make_detector(make_small_rcnn(stages=(1,)))(images)


def test_resized_sizes_match_torchvision():
    torchvision_model = make_small_rcnn(stages=(1,), min_size=80, max_size=133)
    config = _C.Config(
        nopad.from_torchvision(torchvision_model, size_divisible=1).serialize_config()
    )
    images = [torch.zeros(3, *size) for size in torch.randint(20, 200, (150, 2)).tolist()]
    prepared = _C.PreparedImages(nopad.ImageBatch.from_list(images), config, False, torch.float32)
    expected = [torchvision_model.transform.resize(image)[0].shape[1:] for image in images]
    assert list(prepared.pixels.sizes) == expected
