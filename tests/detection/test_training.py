"""R-CNN losses and gradients match torchvision's when both sample the same anchors and boxes."""

from copy import deepcopy
from math import inf, nan

import pytest
import torch
from torch import nn
from torchvision.models.detection.rpn import RPNHead

import nopad
from losses import (
    assert_same_training,
    compute_reference_losses,
    inject_sampler_keys,
    move_to_device,
)
from models import make_random_images, make_random_targets, make_reference_model, make_small_rcnn


def make_hooked_model():
    """Return a model with output-scaling hooks on modules that nopad would otherwise fuse."""
    model = make_small_rcnn(stages=(1, 2))
    body, fpn = model.backbone.body, model.backbone.fpn
    for module in (
        body.bn1,
        body.layer1[0].relu,
        body.layer1[1],
        body.layer2[0].conv2,
        fpn.inner_blocks[0],
        model.rpn.head.conv[0][0],
        model.roi_heads.box_head.fc7,
    ):
        module.register_forward_hook(lambda _module, _input, output: output * 0.9)
    return model


VARIANTS = {
    "basic": make_small_rcnn,
    "resnext": lambda: make_small_rcnn("resnext"),
    "deep RPN head, trainable norms": lambda: make_small_rcnn(
        "bottleneck", nn.BatchNorm2d, (1, 2), rpn_head=RPNHead(24, num_anchors=3, conv_depth=2)
    ),
    "hooks": make_hooked_model,
    "masks and keypoints": lambda: make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint")),
    "group norm": lambda: make_small_rcnn(
        norm=lambda channels: nn.GroupNorm(4, channels), stages=(1, 2)
    ),
}


@pytest.mark.parametrize("size_divisible", [1, 32])
@pytest.mark.parametrize("box_counts", [(3, 1, 0, 12), (0, 0, 0, 0)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_losses_and_gradients_match_torchvision(device, variant, box_counts, size_divisible):
    assert_same_training(VARIANTS[variant](), box_counts, size_divisible, device)


def test_input_gradients_match_torchvision(device):
    torchvision_model = make_small_rcnn(stages=(1, 2)).double().train()
    images = [image.requires_grad_() for image in make_random_images(dtype=torch.float64)]
    targets = make_random_targets(images, box_counts=(1, 2, 1, 1))
    expected = compute_reference_losses(
        make_reference_model(torchvision_model, size_divisible=32), images, targets
    )
    model = inject_sampler_keys(
        nopad.from_torchvision(torchvision_model.to(device), size_divisible=32)
    )
    losses = model(move_to_device(images, device), move_to_device(targets, device))
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(x.values()), images) for x in (losses, expected))
    )


@pytest.fixture
def model(device):
    return nopad.from_torchvision(make_small_rcnn(stages=(1, 2)).to(device).train())


def test_empty_1d_tensor_means_no_boxes(model, device):
    images = move_to_device(make_random_images()[:1], device)
    empty = torch.tensor([], device=device)
    losses = model(images, [{"boxes": empty, "labels": empty}])
    assert losses["loss_box_reg"] == losses["loss_rpn_box_reg"] == 0
    assert losses["loss_classifier"] > 0


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([40, 10, 40, 55], r"\[40, 10, 40, 55\], has no width"),
        ([10, 55, 40, 10], r"\[10, 55, 40, 10\], has no height"),
        ([10, 10, nan, 20], "is not finite"),
        ([10, 10, inf, 20], "is not finite"),
        ([90, 10, 99, 20], "is outside the image"),
    ],
)
def test_invalid_box_error_mentions_original_coordinates(model, device, box, message):
    images = make_random_images()
    targets = make_random_targets(images, box_counts=(2, 3, 1, 1))
    targets[1]["boxes"][2] = torch.tensor(box)
    with pytest.raises(
        ValueError, match=rf"targets\[1\] \(an image of 150x83\): box 2, .*{message}"
    ):
        model(move_to_device(images, device), move_to_device(targets, device))


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda target: None, ValueError, "needs targets"),
        (lambda target: [target, target], ValueError, "1 images but 2 targets"),
        (lambda target: [{"boxes": target["boxes"]}], TypeError, r"targets\[0\] must .* 'labels'"),
        (
            lambda target: [target | {"labels": target["labels"][:1]}],
            ValueError,
            "one entry for each of the 2",
        ),
        (
            lambda target: [target | {"labels": target["labels"].float()}],
            TypeError,
            "integer dtype",
        ),
        (
            lambda target: [target | {"labels": target["labels"] * 0 + 4}],
            ValueError,
            "label 4 but the model has 4",
        ),
        (
            lambda target: [target | {"labels": -target["labels"]}],
            ValueError,
            "which is not a class",
        ),
    ],
)
def test_malformed_target_error_describes_problem(model, device, corrupt, error, message):
    images = make_random_images()[:1]
    (target,) = move_to_device(make_random_targets(images, box_counts=[2]), device)
    with pytest.raises(error, match=message):
        model(move_to_device(images, device), corrupt(target))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda target: {"masks": target["masks"][:, 1:]}, r"masks must be \[2, 97, 131\]"),
        (lambda target: {"masks": None}, "a tensor under 'masks'"),
        (
            lambda target: {"keypoints": target["keypoints"][:, :3]},
            "3 keypoints but the model has 5",
        ),
        (
            lambda target: {"keypoints": target["keypoints"] * 0 + inf},
            "keypoint that is not finite",
        ),
    ],
)
def test_malformed_mask_or_keypoint_error_describes_problem(device, corrupt, message):
    torchvision_model = make_small_rcnn(stages=(1,), heads=("mask", "keypoint")).to(device).train()
    images = make_random_images()[:1]
    (target,) = move_to_device(make_random_targets(images, box_counts=[2]), device)
    with pytest.raises((ValueError, TypeError), match=message):
        nopad.from_torchvision(torchvision_model)(
            move_to_device(images, device), [target | corrupt(target)]
        )


def test_autocast_keeps_losses_and_boxes_in_float32(model, device):
    images = make_random_images()
    targets = make_random_targets(images, box_counts=(2, 3, 1, 1))
    batch = move_to_device(images, device), move_to_device(targets, device)
    float32_losses = inject_sampler_keys(model)(*batch)
    with torch.autocast(device.type, torch.bfloat16):
        losses, detections = model(*batch), model.eval()(batch[0])
    torch.testing.assert_close(
        losses["loss_objectness"], float32_losses["loss_objectness"], rtol=0.05, atol=0
    )
    assert {x.dtype for x in (*losses.values(), detections[0]["boxes"])} == {torch.float32}


def test_training_lowers_loss(device):
    model = nopad.from_torchvision(
        deepcopy(make_small_rcnn(norm=nn.BatchNorm2d, stages=(1, 2))).to(device)
    )
    images = make_random_images()[:2]
    targets = make_random_targets(images, box_counts=(2, 1))
    batch = move_to_device(images, device), move_to_device(targets, device)
    optimizer, total_losses = torch.optim.Adam(model.train().parameters(), lr=1e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        total_losses.append(sum(model(*batch).values()))
        total_losses[-1].backward()
        optimizer.step()
    assert total_losses[-1] < total_losses[0] / 2
