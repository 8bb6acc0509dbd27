"""Tests `nopad convert` on torchvision checkpoints."""

import argparse
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

import nopad
from commands import run_nopad
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_small_rcnn,
    randomize_weights,
)
from nopad._training.architectures import freeze_norms

CONSTRUCTOR_SOURCE = """
from models import make_small_rcnn
def build():
    return make_small_rcnn(stages=(1, 2), heads=["mask"], bbox_reg_weights=(8, 9, 4, 3))
"""


@pytest.fixture
def torchvision_model():
    scope = {}
    exec(CONSTRUCTOR_SOURCE, scope)
    return scope["build"]()


@pytest.fixture
def convert(tmp_path):
    """Return a function that saves `contents` with torch.save, and runs `nopad convert` on it."""
    (tmp_path / "constructor.py").write_text(CONSTRUCTOR_SOURCE)

    def convert(contents, *args):
        torch.save(contents, tmp_path / "model.pth")
        if not {"--arch", "--constructor"} & {*args}:
            args = ("--constructor", f"{tmp_path}/constructor.py:build", *args)
        result = run_nopad(
            "convert", tmp_path / "model.pth", "--output", convert.output_path, *args
        )
        assert (result.returncode == 0) == convert.output_path.exists()
        return result

    convert.output_path = tmp_path / "out/model.safetensors"
    return convert


def add_prefix(prefix, state_dict):
    return {prefix + key: value for key, value in state_dict.items()}


@pytest.mark.parametrize(
    "wrap_state_dict",
    [
        lambda state_dict: state_dict,
        lambda state_dict: add_prefix("module._orig_mod.", state_dict),
        lambda weights: {
            "model": weights,
            "args": argparse.Namespace(lr=1),
            "optimizer": {"state": {}},
        },
        lambda state_dict: {
            "state_dict": add_prefix("net.", state_dict) | {"metric.sum": torch.ones(1)}
        },
    ],
    ids=["state_dict", "DDP and compile", "torchvision's script", "Lightning"],
)
def test_converted_checkpoint_matches_torchvision(convert, torchvision_model, wrap_state_dict):
    convert(wrap_state_dict(torchvision_model.state_dict()), "--class-names", "none", "a", "b", "c")
    detector, images = nopad.Detector(convert.output_path), make_random_images()
    assert detector.class_names == ["none", "a", "b", "c"]
    assert_same_detections(detector(images), detect_unbatched(torchvision_model, images))


@pytest.mark.parametrize("frozen_norm_eps", [None, 0])
def test_convert_with_arch_matches_torchvision(convert, frozen_norm_eps):
    name, sizes = "keypointrcnn_resnet50_fpn", {"min_size": 64, "max_size": 90}
    torchvision_model = torchvision.models.get_model(
        name, weights_backbone=None, num_classes=3, num_keypoints=4, **sizes
    )
    if frozen_norm_eps is not None:
        freeze_norms(torchvision_model.backbone.body, frozen_norm_eps)
    norm = randomize_weights(torchvision_model).eval().backbone.body.bn1
    norm.running_var *= 1e-4  # a small variance makes the result sensitive to eps
    norm.weight.data *= 1e-2
    args = ("--arch", name, "--min-size", "64", "--max-size", "90")
    result = convert(torchvision_model.state_dict(), *args)
    assert ("--norm-eps 0" in result.stderr) == (frozen_norm_eps is not None)
    assert result.returncode == (0 if frozen_norm_eps is None else 1)
    if frozen_norm_eps is not None:
        convert(torchvision_model.state_dict(), *args, "--norm-eps", frozen_norm_eps)
    model, images = nopad.load(convert.output_path).eval(), make_random_images([(50, 60)])
    model.roi_heads.detections_per_img = torchvision_model.roi_heads.detections_per_img = 4
    with torch.no_grad():
        assert_same_detections(model(images), detect_unbatched(torchvision_model, images))


def test_convert_requires_prefix_for_multiple_models(convert, torchvision_model):
    zeroed_state = {key: value * 0 for key, value in torchvision_model.state_dict().items()}
    contents = {"model": zeroed_state, "ema": torchvision_model.state_dict()}
    assert "choose a --prefix among 'model.', 'ema.'" in convert(contents).stderr
    convert(contents, "--prefix", "ema")
    torch.testing.assert_close(
        nopad.load(convert.output_path).state_dict(), torchvision_model.state_dict()
    )


class TouchOnUnpickle:
    """Creates `file` if it is unpickled."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_convert_error_names_cause(convert, torchvision_model, tmp_path):
    assert "would run code" in convert({"model": TouchOnUnpickle(tmp_path / "touched")}).stderr
    assert not (tmp_path / "touched").exists()
    assert "contains no R-CNN" in convert({"weight": torch.ones(1)}).stderr
    assert "roi_heads.mask_head" in convert(make_small_rcnn(stages=(1, 2)).state_dict()).stderr
    assert (
        "No module named 'absent'"
        in convert(torchvision_model.state_dict(), "--constructor", "absent:f").stderr
    )


def test_convert_ignores_pickled_metrics_paths_and_arguments(convert, torchvision_model):
    non_tensor_entries = {
        "AP": np.float64(0.4),
        "curve": np.ones(3),
        "args": argparse.Namespace(data=Path()),
    }
    assert convert({"model": torchvision_model.state_dict(), **non_tensor_entries}).returncode == 0
    torch.testing.assert_close(
        nopad.load(convert.output_path).state_dict(), torchvision_model.state_dict()
    )


def test_unsafe_pickle_error_names_class(convert, torchvision_model):
    assert "loading fractions.Fraction would run code" in convert({"ratio": Fraction(1, 3)}).stderr


def test_convert_does_not_overwrite_inputs_or_other_files(convert, torchvision_model, tmp_path):
    convert(torchvision_model.state_dict())
    torch.save({}, tmp_path / "other.pth")
    for name in ("model.pth", "constructor.py", "other.pth"):
        original_bytes = (tmp_path / name).read_bytes()
        args = ("--constructor", f"{tmp_path}/constructor.py:build", "--output", tmp_path / name)
        result = run_nopad("convert", tmp_path / "model.pth", *args)
        assert (result.returncode, (tmp_path / name).read_bytes()) == (1, original_bytes)
    assert convert(torchvision_model.state_dict()).returncode == 0


def test_convert_rejects_corrupt_checkpoint(torchvision_model, tmp_path):
    torch.save(torchvision_model.state_dict(), file := tmp_path / "model.pth")
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    args = ("--arch", "maskrcnn_resnet50_fpn", "--output", tmp_path / "out")
    assert "model.pth: truncated, corrupt" in run_nopad("convert", file, *args).stderr


def test_convert_overwrites_model_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arch = "fasterrcnn_mobilenet_v3_large_320_fpn"
    model = torchvision.models.get_model(arch, weights_backbone=None, num_classes=2)
    torch.save(model.state_dict(), "best.pth")
    for name in ("first", "second"):
        args = ("--arch", arch, "--output", "model.safetensors", "--class-names", "none", name)
        result = run_nopad("convert", "best.pth", *args)
        assert result.returncode == 0, result.stderr
        assert nopad.Detector("model.safetensors").class_names == ["none", name]


def test_min_size_is_applied_to_rcnn_and_rejected_for_ssd(convert, torchvision_model):
    convert(torchvision_model.state_dict(), "--min-size", "300")
    assert nopad.load(convert.output_path).transform.max_size == 1200
    convert.output_path.unlink()
    name = "ssdlite320_mobilenet_v3_large"
    state_dict = torchvision.models.get_model(
        name, weights_backbone=None, num_classes=2
    ).state_dict()
    assert "SSD has a fixed size" in convert(state_dict, "--arch", name, "--min-size", "300").stderr


def test_convert_reads_safetensors_state_dict(convert, torchvision_model, tmp_path):
    save_file(torchvision_model.state_dict(), file := tmp_path / "weights.safetensors")
    constructor = f"{tmp_path}/constructor.py:build"
    run_nopad("convert", file, "--output", convert.output_path, "--constructor", constructor)
    images = make_random_images()
    assert_same_detections(
        nopad.Detector(convert.output_path)(images), detect_unbatched(torchvision_model, images)
    )
