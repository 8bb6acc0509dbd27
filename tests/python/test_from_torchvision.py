"""Tests of `nopad.from_torchvision` and of the wrapper module that it returns."""

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import nopad
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_random_targets,
    make_small_rcnn,
    randomize_weights,
)


def test_wrapper_shares_parameters_and_state_dict_keys():
    torchvision_model = make_small_rcnn()
    model = nopad.from_torchvision(torchvision_model)
    assert list(model.state_dict()) == list(torchvision_model.state_dict())
    assert all(
        a is b for a, b in zip(model.parameters(), torchvision_model.parameters(), strict=True)
    )
    assert not model.training


def test_wrapper_uses_changes_made_after_wrapping(device):
    model = nopad.from_torchvision(make_small_rcnn(stages=(1, 2)))
    model.roi_heads.box_predictor = FastRCNNPredictor(40, num_classes=2)
    model.roi_heads.detections_per_img = 3
    actual = model.to(device)(nopad.ImageBatch.from_list(make_random_images()).to(device))
    assert [result["labels"].tolist() for result in actual] == [[1] * 3] * 4


def test_wrapper_calls_no_torchvision_operator():
    model, images = nopad.from_torchvision(make_small_rcnn(stages=(1, 2))), make_random_images()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(images)
        sum(
            model.train()(images, make_random_targets(images, box_counts=(1, 2, 0, 1))).values()
        ).backward()
    namespaces = {event.key.partition("::")[0] for event in profile.key_averages()}
    assert namespaces & {"nopad", "torchvision"} == {"nopad"}


def test_unsupported_function_error_mentions_module():
    torchvision_model = make_small_rcnn()
    torchvision_model.backbone.body.layer2[0].relu = nn.LogSoftmax(1)
    with pytest.raises(
        ValueError, match=r"backbone.body.layer2.0.relu \(LogSoftmax\): .*log_softmax"
    ):
        nopad.from_torchvision(torchvision_model)


def test_from_torchvision_rejects_anchor_generator_subclass():
    class CustomAnchors(AnchorGenerator):
        pass

    torchvision_model = make_small_rcnn(
        stages=(1,), rpn_anchor_generator=CustomAnchors(((8,), (16,)), (1.0,))
    )
    with pytest.raises(ValueError, match=r"rpn.anchor_generator \(CustomAnchors\)"):
        nopad.from_torchvision(torchvision_model)


def test_from_torchvision_rejects_unsupported_models():
    with pytest.raises(ValueError, match=r"the model \(Linear\)"):
        nopad.from_torchvision(nn.Linear(1, 1))
    torchvision_model = make_small_rcnn(stages=(1,), heads=["mask"])
    torchvision_model.roi_heads.mask_roi_pool = nn.Identity()
    with pytest.raises(ValueError, match=r"roi_heads\.mask_roi_pool"):
        nopad.from_torchvision(torchvision_model)
    with pytest.raises(ValueError, match="size_divisible must be from 1"):
        nopad.from_torchvision(make_small_rcnn(stages=(1,)), size_divisible=0)


def test_forward_rejects_images_on_other_device():
    with pytest.raises(ValueError, match="images are on device meta but the model is on cpu"):
        nopad.from_torchvision(make_small_rcnn(stages=(1,)))([torch.empty(3, 9, 9, device="meta")])


@pytest.mark.cpu_only
def test_detector_loads_named_model_from_torch_hub_cache(tmp_path, monkeypatch):
    name = "fasterrcnn_resnet50_fpn"
    weights = torchvision.models.get_model_weights(name).DEFAULT
    untrained = randomize_weights(torchvision.models.get_model(name, weights_backbone=None))
    untrained.roi_heads.box_predictor.cls_score.weight.data *= 3
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(
        untrained.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    )

    detector, images = nopad.Detector(name), make_random_images([(30, 190)])
    reference = torchvision.models.get_model(name, weights=weights).eval()
    assert detector.class_names == weights.meta["categories"]
    assert_same_detections(detector(images), detect_unbatched(reference, images))


def test_forward_on_empty_batch_gives_zero_losses():
    losses = nopad.from_torchvision(make_small_rcnn(stages=(1,))).train()([], [])
    assert {loss.item() for loss in losses.values()} == {0}
