"""Round trips through `nopad.save`, and the errors for invalid model files."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torchvision.ops import FrozenBatchNorm2d

import nopad
from models import assert_same_detections, make_random_images, make_small_rcnn


@pytest.fixture
def model():
    return nopad.from_torchvision(make_small_rcnn(stages=(1, 2)), size_divisible=32)


@pytest.fixture
def model_path(model, tmp_path):
    nopad.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_save_and_load_preserve_model(model, model_path):
    class_names, category_ids = ["background", 'a "cat"\n', "café", "<b>"], [0, 90, "abc", -3]
    model.backbone.body.conv1.requires_grad_(False)
    model.roi_heads.nms_thresh = 0.25
    model.rpn.fg_bg_sampler.positive_fraction = 0.125
    nopad.save(model, model_path, class_names, category_ids)
    loaded, detector = nopad.load(model_path), nopad.Detector(model_path)

    assert (loaded.class_names, loaded.category_ids) == (class_names, category_ids)
    assert (detector.class_names, detector.category_ids) == (class_names, category_ids)
    assert loaded.serialize_config() == model.serialize_config()
    assert repr(loaded.backbone.body.layer2) == repr(model.backbone.body.layer2)
    assert repr(loaded.backbone.fpn) == repr(model.backbone.fpn)
    assert [parameter.requires_grad for parameter in loaded.parameters()] == [
        parameter.requires_grad for parameter in model.parameters()
    ]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    images = make_random_images()
    torch.testing.assert_close(loaded.eval()(images), model(images), rtol=0, atol=0)


def test_saved_tensors_load_into_torchvision(model, model_path):
    torchvision_model = make_small_rcnn(stages=(1, 2))
    torchvision_model.load_state_dict(safetensors.torch.load_file(model_path))
    torch.testing.assert_close(torchvision_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_save_preserves_eps_of_each_batch_norm(model, model_path):
    norms = [module for module in model.modules() if isinstance(module, FrozenBatchNorm2d)]
    norms[0].eps, norms[1].eps = 0.0, 0.5
    nopad.save(model, model_path)
    images = make_random_images()
    assert_same_detections(nopad.Detector(model_path)(images), model(images))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_run_in_float32(model, model_path, dtype):
    nopad.save(model.to(dtype), model_path)
    images = make_random_images()
    expected = model.float()(images)
    assert_same_detections(nopad.Detector(model_path)(images), expected)
    assert_same_detections(nopad.load(model_path).eval()(images), expected)


def test_default_model_has_current_format_version():
    with safetensors.safe_open(nopad._C.default_model_path(), "pt") as file:
        assert file.metadata()["format_version"] == str(nopad._C.FORMAT_VERSION)


def edit_model_file(model_path, edit):
    """Rewrite the file at `model_path` after `edit(metadata, tensors)` has changed its contents."""
    with safetensors.safe_open(model_path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(model_path.read_bytes())
    edit(metadata, tensors)
    safetensors.torch.save_file(tensors, model_path, metadata)


def update_metadata(model_path, **values):
    edit_model_file(model_path, lambda metadata, _: metadata.update(values))


def downgrade_to_model_format_1(metadata, _tensors):
    modules = json.loads(metadata["modules"])
    # Version 1 has no graphs. Its module list includes rpn and roi_heads, before their children.
    modules += [{"name": name, "type": "", "settings": {}} for name in ("rpn", "roi_heads")]
    modules.sort(key=lambda module: (module["name"].partition(".")[0], "." in module["name"]))
    metadata.update(format_version="1", modules=json.dumps(modules))
    del metadata["graphs"]


def test_model_format_1_file_gives_same_detections_as_current_format(tmp_path):
    # The default model has a TwoMLPHead, which fixtures/version_1.safetensors lacks.
    model_path = Path(shutil.copy(nopad._C.default_model_path(), tmp_path))
    edit_model_file(model_path, downgrade_to_model_format_1)
    images = make_random_images()
    actual = nopad.Detector(model_path, score_threshold=0)(images)
    expected = nopad.Detector(score_threshold=0)(images)
    assert all(len(detections["boxes"]) > 0 for detections in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def set_max_size_to_zero(metadata, _tensors):
    config = json.loads(metadata["config"])
    config["transform"]["max_size"] = 0
    metadata["config"] = json.dumps(config)


# Maps each expected error message to a function that corrupts a valid file.
CORRUPTION_BY_MESSAGE = {
    "no such file": lambda model_path: model_path.unlink(),
    "not a safetensors file": lambda model_path: model_path.write_bytes(b""),
    "weights of torch.save, not a model file": lambda model_path: torch.save(
        {"a": torch.ones(1)}, model_path
    ),
    "the file is truncated: .* got 100": lambda model_path: model_path.write_bytes(
        model_path.read_bytes()[:100]
    ),
    "tensor .*: the file is truncated": lambda model_path: model_path.write_bytes(
        model_path.read_bytes()[:-1]
    ),
    "the header is corrupt": lambda model_path: model_path.write_bytes(
        model_path.read_bytes().replace(b":", b";", 1)
    ),
    # The brackets are never closed, so only a check during parsing reports the depth.
    "the header is corrupt: JSON is nested more than 16": lambda model_path: model_path.write_bytes(
        (2**24).to_bytes(8, "little") + b'{"a":'.ljust(2**24, b"[")
    ),
    "header size .* over the limit": lambda model_path: model_path.write_bytes(
        (2**60).to_bytes(8, "little") + b"{}"
    ),
    "not a nopad model": lambda model_path: edit_model_file(
        model_path, lambda metadata, _: metadata.clear()
    ),
    "version 5 needs a newer nopad": lambda model_path: update_metadata(
        model_path, format_version="5"
    ),
    "nested more than 16": lambda model_path: update_metadata(
        model_path, config="[" * 10**5 + "]" * 10**5
    ),
    "max_size must be from": lambda model_path: edit_model_file(model_path, set_max_size_to_zero),
    'no tensor "rpn.head.cls_logits.weight"': lambda model_path: edit_model_file(
        model_path, lambda _, tensors: tensors.pop("rpn.head.cls_logits.weight")
    ),
}


@pytest.mark.parametrize("load", [nopad.Detector, nopad.load])
@pytest.mark.parametrize("message", CORRUPTION_BY_MESSAGE)
def test_corrupt_file_error_mentions_path_and_cause(model_path, load, message):
    CORRUPTION_BY_MESSAGE[message](model_path)
    with pytest.raises(ValueError, match=f"{re.escape(str(model_path))}: .*{message}"):
        load(model_path)


def test_save_rejects_untraceable_model_and_keeps_existing_file(model, model_path):
    original_bytes = model_path.read_bytes()
    model.backbone.body.layer1[0].relu.forward = lambda batch: batch.map(torch.sin)
    with pytest.raises(ValueError, match=r"backbone.body.layer1.0.* \(\w+\): .*batch.map"):
        nopad.save(model, model_path)
    assert list(model_path.parent.iterdir()) == [model_path]
    assert model_path.read_bytes() == original_bytes


def test_save_rejects_invalid_arguments(model, model_path):
    with pytest.raises(ValueError, match="class_names has 3 entries but the model has 4"):
        nopad.save(model, model_path, ["a", "b", "c"])
    with pytest.raises(TypeError, match=r"from nopad\.from_torchvision .* got FasterRCNN"):
        nopad.save(make_small_rcnn(stages=(1,)), model_path)
