"""A loaded model trains as it did before it was saved, or raises an error."""

import random
from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import nopad
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_random_targets,
    make_small_rcnn,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::UserWarning")]


class ResidualBackbone(nn.Module):
    out_channels = 8

    def __init__(self, branch):
        super().__init__()
        self.stem, self.norm, self.branch = nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), branch

    def forward(self, images):
        features = self.norm(self.stem(images))
        return features + (self.branch(features.relu()) if self.training else features.relu())


def make_fcos(backbone):
    anchors = AnchorGenerator(((8,),), (1.0,))
    return FCOS(
        backbone,
        num_classes=4,
        min_size=64,
        max_size=96,
        anchor_generator=anchors,
        head=FCOSHead(8, num_anchors=1, num_classes=4, num_convs=0),
    )


def save_and_load(model, directory):
    nopad.save(model, directory / "model")
    return nopad.load(directory / "model")


def run_training_step(model):
    """Run one training step, and return the losses, the gradients and the `state_dict`."""
    torch.manual_seed(1)
    images = make_random_images([(64, 80), (70, 64)] * 2)
    losses = model(images, make_random_targets(images, [1] * 4))
    sum(losses.values()).backward()
    return losses, {key: value.grad for key, value in model.named_parameters()}, model.state_dict()


def drop_path(features):
    keep_mask = 0.6 + torch.rand(
        (features.shape[0], 1, 1, 1), dtype=features.dtype, device=features.device
    )
    return features.div(0.6) * keep_mask.floor_()


def test_custom_drop_path_trains_identically_after_load(tmp_path):
    model = nopad.from_torchvision(make_fcos(ResidualBackbone(drop_path)))
    loaded, eager = save_and_load(model, tmp_path), deepcopy(model)
    eager.backbone.register_forward_hook(lambda *_: None)  # A hook forces eager mode.
    expected = run_training_step(eager)
    assert expected[2]["backbone.norm.running_mean"].any()
    for variant in (model, loaded):
        torch.testing.assert_close(run_training_step(variant), expected)


def test_loaded_model_rejects_training_if_train_mode_was_untraceable(tmp_path):
    model = nopad.from_torchvision(
        make_fcos(ResidualBackbone(lambda features: features * random.random()))
    )
    with pytest.warns(UserWarning, match="backbone will not be trainable: .* draws random"):
        loaded = save_and_load(model, tmp_path)
    for start_training in (lambda: run_training_step(loaded), loaded.train):
        with pytest.raises(ValueError, match="backbone cannot train as it did"):
            start_training()
    images = make_random_images()
    torch.testing.assert_close(loaded.eval()(images), model.eval()(images))
    loaded.backbone.train_as_in_eval()
    model.train().backbone.eval()
    torch.testing.assert_close(run_training_step(loaded.train()), run_training_step(model))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, features):
        return features * 1

    @staticmethod
    def backward(_, gradient):
        return -gradient


class GradientReversal(nn.Module):
    def forward(self, features):
        return ReverseGradient.apply(features)


def test_custom_backward_warns_on_save_and_loaded_model_rejects_training(tmp_path):
    torchvision_model = make_small_rcnn(stages=(1,))
    torchvision_model.roi_heads.box_head = nn.Sequential(
        torchvision_model.roi_heads.box_head, GradientReversal()
    )
    with pytest.warns(UserWarning, match="has a custom backward"):
        loaded = save_and_load(nopad.from_torchvision(torchvision_model), tmp_path)
    with pytest.raises(ValueError, match=r"roi_heads\.box_head cannot train as it did"):
        loaded.train()


@pytest.mark.parametrize("owner", ["model", "backbone"])
def test_norms_frozen_by_train_override_stay_frozen_after_load(owner, tmp_path):
    torchvision_model = make_small_rcnn(norm=nn.BatchNorm2d, stages=(1,))
    module = torchvision_model if owner == "model" else torchvision_model.backbone

    class FrozenStemNorm(type(module)):
        def train(self, mode=True):
            super().train(mode)
            torchvision_model.backbone.body.bn1.eval()
            return self

    module.__class__ = FrozenStemNorm
    initial_state = deepcopy(torchvision_model.state_dict())
    model = nopad.from_torchvision(torchvision_model).train()
    assert type(nopad.to_torchvision(model)) is type(torchvision_model)
    loaded = save_and_load(model, tmp_path)
    expected = run_training_step(model)
    torch.testing.assert_close(run_training_step(loaded), expected)
    keys = (f"backbone.body.{name}.running_mean" for name in ("bn1", "layer1.0.bn1"))
    assert [torch.equal(expected[2][key], initial_state[key]) for key in keys] == [True, False]


class LoraConv(nn.Conv2d):
    """Merges `update` into `weight` in eval mode, as a LoRA layer does."""

    def __init__(self):
        super().__init__(3, 8, 8, 8)
        self.update = nn.Parameter(torch.randn_like(self.weight) / 9)

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update.data if mode else self.update.data
        return super().train(mode)

    def forward(self, images):
        return self._conv_forward(images, self.weight + self.update * self.training, self.bias)


def test_weight_merging_train_override_preserves_detections(tmp_path):
    torchvision_model = make_fcos(ResidualBackbone(torch.tanh))
    torchvision_model.backbone.stem, torchvision_model.score_thresh = LoraConv(), 0
    images = make_random_images()[:2]
    expected = detect_unbatched(deepcopy(torchvision_model).eval(), images)
    with pytest.warns(UserWarning, match=r"call eval\(\) on the model first"):
        model = nopad.from_torchvision(torchvision_model).eval()
    with pytest.warns(UserWarning, match="will not be trainable"):
        loaded = save_and_load(model, tmp_path).eval()
    for detect in (model, loaded):
        assert_same_detections(detect(images), expected)
