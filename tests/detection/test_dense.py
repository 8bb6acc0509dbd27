"""Compares the dense (one-stage) detectors with torchvision at a batch size of 1."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection import fcos, retinanet
from torchvision.ops import sigmoid_focal_loss

import nopad
from dense_models import (
    ARCHITECTURES,
    compute_unbatched_losses,
    make_dense_model,
    randomize_dense_weights,
)
from losses import move_to_device
from models import (
    SIZES,
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_random_targets,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BUILDERS = [
    "retinanet_resnet50_fpn",
    "retinanet_resnet50_fpn_v2",
    "fcos_resnet50_fpn",
    "ssd300_vgg16",
    "ssdlite320_mobilenet_v3_large",
]


def wrap_model(torchvision_model):
    return nopad.from_torchvision(torchvision_model, torchvision_model.transform.size_divisible)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_detections_match_torchvision(architecture, device):
    torchvision_model, images = make_dense_model(architecture), make_random_images()
    expected = detect_unbatched(torchvision_model, images)
    model = wrap_model(torchvision_model)
    assert isinstance(model, type(torchvision_model))
    assert_same_detections(nopad.Detector(model, device=device)(images), expected)
    assert_same_detections(model.to(device)(move_to_device(images, device)), expected)
    assert model([]) == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_detector_is_bitwise_invariant_to_batch_and_threads(architecture):
    model, images = nopad.from_torchvision(make_dense_model(architecture)), make_random_images()
    unbatched = [nopad.Detector(model, threads=1)([image])[0] for image in images[:2]]
    torch.testing.assert_close(
        nopad.Detector(model, threads=2)(images)[:2], unbatched, rtol=0, atol=0
    )


def assert_same_training(torchvision_model, device="cpu", box_counts=(3, 1, 0, 7), sizes=SIZES):
    torchvision_model = torchvision_model.double().train()
    for module in torchvision_model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    images = make_random_images(sizes, torch.float64)
    targets, reference = make_random_targets(images, box_counts), deepcopy(torchvision_model)
    expected = compute_unbatched_losses(reference, images, targets)
    model = wrap_model(torchvision_model.to(device))
    losses = model(move_to_device(images, device), move_to_device(targets, device))
    assert list(losses) == list(expected)
    torch.testing.assert_close(losses, expected, rtol=1e-9, atol=1e-12, check_device=False)
    gradients = []
    for module, result in ((model, losses), (reference, expected)):
        sum(result.values()).backward()
        gradients.append({name: value.grad for name, value in module.named_parameters()})
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-10, check_device=False)


@pytest.mark.parametrize("box_counts", [(3, 1, 0, 7), (0, 0, 0, 0)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_losses_and_gradients_match_torchvision(architecture, box_counts, device):
    assert_same_training(make_dense_model(architecture), device, box_counts)


@pytest.mark.parametrize("loss", ["smooth_l1", "ciou"])
def test_retinanet_box_loss_types_match_torchvision(loss):
    torchvision_model = make_dense_model("retinanet")
    torchvision_model.head.regression_head._loss_type = loss
    assert_same_training(torchvision_model)


@pytest.mark.parametrize(("architecture", "module"), [("retinanet", retinanet), ("fcos", fcos)])
def test_replaced_focal_loss_is_called(architecture, module, monkeypatch):
    monkeypatch.setattr(
        module, "sigmoid_focal_loss", partial(sigmoid_focal_loss, alpha=0.6, gamma=1)
    )
    assert_same_training(make_dense_model(architecture))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_replaced_compute_loss_receives_torchvision_arguments(architecture, tmp_path):
    torchvision_model, recorded_arguments = make_dense_model(architecture).train(), []
    images = make_random_images([(90, 130)] * 2)
    targets = [
        target | {"weight": 0.5} for target in make_random_targets(images, box_counts=(2, 0))
    ]
    targets = [{key: target[key] for key in ("boxes", "labels", "weight")} for target in targets]
    model = wrap_model(torchvision_model)

    def compute_loss(*arguments):
        recorded_arguments.append(arguments)
        return {"custom": arguments[1]["cls_logits"].sum()}

    for loss_owner in (model, torchvision_model):
        (loss_owner if architecture == "ssd" else loss_owner.head).compute_loss = compute_loss
    assert list(torchvision_model(images, targets)) == ["custom"]
    expect_warning = pytest.warns(UserWarning, match="source model's compute_loss")
    with expect_warning if architecture == "ssd" else nullcontext():
        assert list(model(images, targets)) == ["custom"]
    torch.testing.assert_close(*recorded_arguments, rtol=1e-4, atol=1e-4)
    with pytest.warns(UserWarning, match="replace .*compute_loss again"):
        nopad.save(model, tmp_path / "model.safetensors")


def test_subclass_compute_loss_is_called():
    class DoubledLossRetinaNet(retinanet.RetinaNet):
        def compute_loss(self, *arguments):
            return {key: 2 * loss for key, loss in super().compute_loss(*arguments).items()}

    torchvision_model = make_dense_model("retinanet")
    torchvision_model.__class__ = DoubledLossRetinaNet
    assert_same_training(torchvision_model)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", BUILDERS)
def test_builder_model_matches_torchvision_after_save_and_load(name, tmp_path):
    resize_options = {} if "ssd" in name else {"min_size": 160, "max_size": 300}
    torchvision_model = torchvision.models.get_model(
        name, weights_backbone=None, num_classes=5, **resize_options
    )
    torchvision_model = randomize_dense_weights(torchvision_model).eval()
    images = make_random_images([(97, 131), (150, 83)])
    torchvision_model.detections_per_img = 30
    model = wrap_model(torchvision_model)
    expected = detect_unbatched(torchvision_model, images)
    model_path = tmp_path / "model.safetensors"
    nopad.save(model, model_path)
    assert_same_detections(nopad.Detector(model_path)(images), expected)
    loaded = nopad.load(model_path).eval()
    assert [type(child) for child in loaded.children()] == [
        type(child) for child in torchvision_model.children()
    ]
    assert loaded.serialize_config() == model.serialize_config()
    assert_same_detections(loaded(images), expected)
    assert_same_detections(detect_unbatched(nopad.to_torchvision(loaded), images), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name", BUILDERS)
def test_builder_losses_and_gradients_match_torchvision(name):
    resize_options = {} if "ssd" in name else {"min_size": 160, "max_size": 300}
    torchvision_model = torchvision.models.get_model(
        name, weights_backbone=None, num_classes=5, **resize_options
    )
    assert_same_training(
        randomize_dense_weights(torchvision_model), box_counts=(3, 2), sizes=[(97, 131), (150, 83)]
    )
