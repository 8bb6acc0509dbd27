"""Non-finite weights and outputs raise an error, instead of giving no detections."""

import pytest
import safetensors.torch
import torch

import nopad
from models import make_random_images, make_small_rcnn
from nopad._serialization.files import to_model_file


@pytest.fixture
def model():
    return nopad.from_torchvision(make_small_rcnn(stages=(1,), heads=["mask"]))


def save_without_validation(model, path):
    """Write `model` without the finiteness check of `nopad.save`, as earlier releases did."""
    file = to_model_file(model)
    safetensors.torch.save_file(file.tensors, path, file.metadata)
    return path


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "name",
    [
        "backbone.body.conv1.weight",
        "backbone.body.bn1.running_var",
        "roi_heads.mask_predictor.conv5_mask.bias",
    ],
)
def test_non_finite_weight_error_mentions_key(model, tmp_path, name, value):
    model.state_dict()[name].view(-1)[-1] = value
    with pytest.raises(ValueError, match=f"{name} contains NaN or infinity"):
        nopad.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    model_path = save_without_validation(model, tmp_path / "model")
    with pytest.raises(ValueError, match=f"{name} contains NaN or infinity"):
        nopad.Detector(model_path)
    with pytest.warns(UserWarning, match=f"{name} contains NaN"):
        loaded = nopad.load(model_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), equal_nan=True)


@pytest.mark.parametrize("variance", [0, -1])
def test_non_finite_folded_norm_error_mentions_layer(model, tmp_path, variance):
    norm = model.backbone.body.bn1
    norm.eps, norm.running_var[3] = 0, variance
    with pytest.raises(
        ValueError, match=r"backbone\.body\.conv1 .* norm folded in, are not finite"
    ):
        nopad.save(model, tmp_path / "model")


def test_detector_rejects_weights_that_overflow_its_dtype(model):
    model.rpn.head.cls_logits.bias.data[0] = 1e5
    assert len(nopad.Detector(model)(make_random_images())[0]["boxes"])
    with pytest.raises(ValueError, match=r"cls_logits .* not finite in float16"):
        nopad.Detector(model, dtype=torch.float16)


def test_detector_raises_on_activation_overflow(model, device):
    for layer in (model.backbone.body.conv1, model.backbone.body.layer1[0].conv1):
        layer.weight.data *= 1e25
    with pytest.raises(ValueError, match="overflow float32"):
        nopad.Detector(model, device=device)(make_random_images())


@pytest.mark.parametrize("name", ["backbone.body.conv1", "roi_heads.box_predictor.bbox_pred"])
def test_wrapped_model_raises_on_non_finite_output(model, name):
    model.get_submodule(name).weight.data[:, 0] = torch.nan
    with pytest.raises(ValueError, match="output is not finite"):
        model(make_random_images())


def test_save_rejects_unrepresentable_category_id(model, tmp_path):
    for category_id in (2**63, 1.5, None):
        with pytest.raises(ValueError, match=f"64-bit integer or a string, got {category_id}"):
            nopad.save(model, tmp_path / "model", category_ids=[0, 1, 2, category_id])
