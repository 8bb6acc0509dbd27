"""Patches and hooks apply to layers, and are reported on the stages that nopad runs in C++.

The stages are the transform, the RPN, the RoI heads and the RoI pooler, apart from their layers.
"""

from functools import wraps

import pytest
import torch
from torch import nn
from torchvision.models.detection import roi_heads, rpn
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.models.resnet import BasicBlock
from torchvision.ops import boxes

import nopad
from losses import KeyedSampler, inject_sampler_keys
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_random_targets,
    make_reference_model,
    make_small_rcnn,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture
def torchvision_model():
    return make_small_rcnn(stages=(1, 2))


@pytest.fixture
def images():
    return make_random_images([(97, 131), (150, 83)])


@pytest.mark.parametrize(
    "name", ["fastrcnn_loss", "maskrcnn_loss", "keypointrcnn_loss", "compute_loss"]
)
def test_replaced_loss_receives_torchvision_arguments(name, monkeypatch):
    torchvision_model = make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint")).double().train()
    images = make_random_images([(97, 131)], torch.float64)
    targets = make_random_targets(images, box_counts=[3])
    reference = make_reference_model(torchvision_model, size_divisible=32)
    reference.roi_heads.fg_bg_sampler = KeyedSampler(reference.roi_heads.fg_bg_sampler)
    model = inject_sampler_keys(nopad.from_torchvision(torchvision_model, size_divisible=32))
    recorded_values = []
    loss_owner = rpn.RegionProposalNetwork if name == "compute_loss" else roi_heads
    original_function = getattr(loss_owner, name)

    @wraps(original_function)
    def record_args_and_return_sentinel(*arguments):
        recorded_values.append([arg for arg in arguments if not isinstance(arg, nn.Module)])
        sentinel = recorded_values[-1][0].sum() * 0 + 111
        return (sentinel, sentinel) if name in ("fastrcnn_loss", "compute_loss") else sentinel

    monkeypatch.setattr(loss_owner, name, record_args_and_return_sentinel)
    expected, losses = reference(images, targets), model(images, targets)
    torch.testing.assert_close(
        recorded_values[1], recorded_values[0], check_dtype=name != "keypointrcnn_loss"
    )
    sentinel_keys = [
        [key for key, loss in result.items() if loss == 111 and loss.requires_grad]
        for result in (losses, expected)
    ]
    assert sentinel_keys[0] == sentinel_keys[1] != []


def halve_output(_module, _inputs, output):
    return output * 0.5


LAYER_MODIFICATIONS = {
    "hook": lambda model: model.backbone.body.conv1.register_forward_hook(halve_output),
    "hook in place": lambda model: model.backbone.body.conv1.register_forward_hook(
        lambda _module, _inputs, output: (output.mul_(0.5), None)[1]
    ),
    "pre-hook": lambda model: model.roi_heads.box_head.fc7.register_forward_pre_hook(
        lambda _, inputs: inputs[0].tanh()
    ),
    "rpn hook": lambda model: model.rpn.head.bbox_pred.register_forward_hook(halve_output),
    "forward": lambda model: setattr(model.backbone.body.layer1[0].relu, "forward", torch.tanh),
    "layer": lambda model: setattr(model.backbone.body.layer1[0], "relu", nn.SiLU()),
    "epsilon": lambda model: setattr(model.backbone.body.bn1, "eps", 0.5),
    "stride": lambda model: setattr(model.backbone.body.conv1, "stride", (1, 1)),
    "dropout": lambda model: setattr(
        model.roi_heads.box_predictor,
        "cls_score",
        nn.Sequential(nn.Dropout(), nn.Linear(40, 4)).eval(),
    ),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(model.backbone.body.conv1),
}


def assert_wrapped_and_saved_match_source(model, torchvision_model, images, directory):
    expected = detect_unbatched(torchvision_model, images)
    assert_same_detections(model(images), expected)
    nopad.save(model, directory / "model.safetensors")
    assert_same_detections(nopad.Detector(directory / "model.safetensors")(images), expected)
    assert_same_detections(nopad.load(directory / "model.safetensors").eval()(images), expected)


@pytest.mark.parametrize("after_wrapping", [False, True])
@pytest.mark.parametrize("change", LAYER_MODIFICATIONS)
def test_layer_change_applies_to_model_and_saved_file(
    torchvision_model, images, change, after_wrapping, tmp_path
):
    if not after_wrapping:
        LAYER_MODIFICATIONS[change](torchvision_model)
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    model(images)
    if after_wrapping:
        LAYER_MODIFICATIONS[change](model)
    assert_wrapped_and_saved_match_source(model, torchvision_model, images, tmp_path)


def test_patched_class_applies_to_model_and_saved_file(
    torchvision_model, images, monkeypatch, tmp_path
):
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    original_function = BasicBlock.forward
    model(images)
    monkeypatch.setattr(
        BasicBlock, "forward", lambda self, features: original_function(self, features) * 0.7
    )
    assert_wrapped_and_saved_match_source(model, torchvision_model, images, tmp_path)
    expected = detect_unbatched(torchvision_model, images)
    monkeypatch.undo()
    assert_same_detections(nopad.load(tmp_path / "model.safetensors").eval()(images), expected)


def test_read_only_hook_runs_and_save_warns(torchvision_model, images, tmp_path):
    recorded_values = []
    torchvision_model.backbone.body.layer1.register_forward_hook(
        lambda _m, _i, output: recorded_values.append(output)
    )
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    model(images)
    assert [output.device.type for output in recorded_values] == ["cpu"]
    with pytest.warns(UserWarning, match=r"hooks on backbone\.body\.layer1"):
        nopad.save(model, tmp_path / "model.safetensors")
    assert len(recorded_values) == 1


def test_save_rejects_data_dependent_hook(torchvision_model, tmp_path):
    def rescale(_module, _inputs, output):
        return output / output.values.abs().max().item()

    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    model.backbone.body.layer1.register_forward_hook(rescale)
    with pytest.raises(ValueError, match="nopad cannot run backbone"):
        nopad.save(model, tmp_path / "model.safetensors")


@pytest.mark.parametrize("stage", ["transform", "rpn", "roi_heads", "roi_heads.box_roi_pool"])
def test_stage_hook_warns_if_read_only_and_raises_otherwise(torchvision_model, images, stage):
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    model.get_submodule(stage).register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=f"hooks on {stage} are never called"):
        model(images)
    model.get_submodule(stage).register_forward_hook(lambda _, inputs, output: output)
    with pytest.raises(ValueError, match=f"{stage} .* a hook may change a value"):
        model(images)


@pytest.mark.parametrize("after_wrapping", [False, True])
@pytest.mark.parametrize(
    ("get_owner", "name"),
    [
        (lambda model: model.transform, "normalize"),
        (lambda model: model.rpn, "filter_proposals"),
        (lambda model: model.roi_heads, "postprocess_detections"),
        (lambda model: model.roi_heads.box_coder, "decode"),
        (lambda model: model, "eager_outputs"),
        (lambda _: GeneralizedRCNNTransform, "resize"),
        (lambda _: boxes, "batched_nms"),
    ],
)
def test_patched_stage_is_rejected(
    torchvision_model, images, get_owner, name, after_wrapping, monkeypatch
):
    model = (
        nopad.from_torchvision(torchvision_model, size_divisible=32)
        if after_wrapping
        else torchvision_model
    )
    monkeypatch.setattr(get_owner(model), name, lambda *_: None)
    calls = [lambda: nopad.from_torchvision(model)]
    if after_wrapping:
        calls = [lambda: model(images), lambda: nopad.Detector(model)]
    for call in calls:
        with pytest.raises(ValueError, match=f"{name}.* has been replaced"):
            call()


class DataDependent(nn.Module):
    def forward(self, features):
        return features if features.values.mean() > 0 else -features


class CallCounter(nn.Module):
    calls = 0

    def forward(self, features):
        self.calls += 1
        return features * self.calls


def test_untraceable_layer_warns_and_trains(torchvision_model, images, tmp_path):
    torchvision_model.backbone.body.layer1[0].relu = DataDependent()
    with pytest.warns(
        UserWarning, match=r"save will reject backbone.body.layer1.0.relu \(DataDependent\)"
    ):
        model = nopad.from_torchvision(torchvision_model, size_divisible=32).train()
    sum(model(images, make_random_targets(images, box_counts=(1, 2))).values()).backward()
    assert torchvision_model.backbone.body.conv1.weight.grad.abs().sum() > 0
    with pytest.raises(ValueError, match=r"layer1.0.relu \(DataDependent\)"):
        nopad.save(model, tmp_path / "model.safetensors")


def test_stateful_layer_runs_in_every_call(torchvision_model, images):
    counter = torchvision_model.backbone.body.relu = CallCounter()
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    results = [model(images)[0]["scores"] for _ in range(3)]
    assert counter.calls == 3
    assert not torch.equal(*results[1:])


def test_from_torchvision_warns_if_size_divisible_differs_from_transform():
    torchvision_model = make_small_rcnn(stages=(1,), size_divisible=64)
    with pytest.warns(UserWarning, match="size_divisible is 32, but the model's transform has 64"):
        nopad.from_torchvision(torchvision_model, size_divisible=32)
    for size_divisible in (1, 64):
        nopad.from_torchvision(torchvision_model, size_divisible)


def test_replacing_torchvision_backbone_after_wrapping_warns(torchvision_model, images):
    model = nopad.from_torchvision(torchvision_model, size_divisible=32)
    torchvision_model.backbone = make_small_rcnn(stages=(1, 2)).backbone
    with pytest.warns(UserWarning, match="source model's backbone"):
        model(images)


def test_single_mean_is_broadcast_to_all_channels(tmp_path):
    torchvision_model = make_small_rcnn(stages=(1, 2), image_mean=[0.4], image_std=[0.3])
    torchvision_model.backbone.body.conv1 = nn.Conv2d(4, 64, 7, 2, 3)
    assert_wrapped_and_saved_match_source(
        nopad.from_torchvision(torchvision_model, size_divisible=32),
        torchvision_model,
        [torch.rand(4, 90, 70)],
        tmp_path,
    )
