"""Tests that the message for a user's mistake gives its cause and a solution."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import nopad
from commands import SAMPLES, data_flags, run_app, run_nopad, write_squares
from dense_models import make_dense_model
from models import assert_same_detections, make_small_rcnn
from query_models import (
    detect_with_transformers,
    make_processor,
    make_smooth_images,
    make_transformers_model,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def directory(tmp_path):
    """Return a directory with two state dicts and the output directory of a training run."""
    torch.save({"a": torch.ones(1)}, tmp_path / "weights.pth")
    torch.save({"a": torch.ones(1)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    (tmp_path / "run").mkdir()
    shutil.copy(FIXTURES / "version_1_checkpoint.pt", tmp_path / "run/checkpoint.pt")
    shutil.copy(FIXTURES / "version_1.safetensors", tmp_path / "run/model.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("weights.pth", "convert them with nopad convert"),
        ("old.pth", "convert them with nopad convert"),
        ("run/checkpoint.pt", "only --resume reads: use best.safetensors"),
        ("run", "run/model.safetensors"),
    ],
)
def test_wrong_model_file_error_suggests_solution(directory, name, message):
    for load_model in (nopad.Detector, nopad.load):
        with pytest.raises(ValueError, match=message):
            load_model(directory / name)
    for run in (run_app, partial(run_nopad, "detect")):
        assert message in run("--model", directory / name, SAMPLES / "rocket.jpg").stderr
    data = data_flags(directory, write_squares(directory, 1))
    result = run_nopad("train", *data, "--weights", directory / name, "--output", directory / "new")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run/checkpoint.pt", "needs no conversion"),
        ("run/model.safetensors", "needs no conversion"),
        ("run", "pass the weights file"),
    ],
)
def test_convert_rejects_wrong_weights_file(directory, name, message):
    assert message in run_nopad("convert", directory / name, "--output", directory / "new").stderr


def test_detector_rejects_directory_as_image(directory):
    with pytest.raises(ValueError, match="got a directory; pass a list"):
        nopad.Detector()(directory)


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", "facebook/detr-resnet-50"),
        ("train", "--data", "."),
        ("train", "--data", ".", "--backbone", "resnet18.a1_in1k"),
    ],
)
def test_offline_download_error_suggests_solution(arguments, tmp_path, monkeypatch):
    data_flags(tmp_path, write_squares(tmp_path, 1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    result = run_nopad(*arguments, "--output", "new")
    assert "cannot be downloaded: check the network and HF_HUB_OFFLINE, or " in result.stderr


def test_hub_name_accepts_revision(tmp_path, monkeypatch):
    cached_repository, models_by_revision = tmp_path / "models--some--detr", {}
    for commit, revision in (("a" * 40, "main"), ("b" * 40, "refs/pr/1")):
        models_by_revision[revision] = make_transformers_model("detr")
        for component in (models_by_revision[revision], make_processor("detr")):
            component.save_pretrained(cached_repository / "snapshots" / commit)
        (cached_repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        (cached_repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    images = make_smooth_images([(60, 80)])
    for suffix, revision in (
        ("", "main"),
        ("@refs/pr/1", "refs/pr/1"),
        ("@" + "b" * 40, "refs/pr/1"),
    ):
        expected = detect_with_transformers(
            models_by_revision[revision], make_processor("detr"), images
        )
        assert_same_detections(nopad.Detector("some/detr" + suffix)(images), expected)


def write_crowded_dataset(directory, box_count):
    """Write one image with `box_count` boxes, and return the `nopad train` flags to train on it."""
    document = write_squares(directory, 1)
    boxes = ([index % 20 * 6, index // 20 * 4, 5, 4] for index in range(box_count))
    document["annotations"] = [{"image_id": 0, "category_id": 7, "bbox": box} for box in boxes]
    return (*data_flags(directory, document), "--epochs", 1, "--output", directory / "run")


def test_detr_too_few_queries_warning_does_not_suggest_detections_per_image(tmp_path):
    for component in (make_transformers_model("detr"), make_processor("detr")):
        component.save_pretrained(tmp_path / "pretrained")
    flags = ("--weights", tmp_path / "pretrained", "--detections-per-image", 50)
    stderr = run_nopad("train", *write_crowded_dataset(tmp_path, 25), *flags).stderr
    assert ("has 12 queries" in stderr, "--detections-per-image" in stderr) == (True, False)


@pytest.mark.parametrize("family", ["rcnn", "fcos"])
def test_detections_per_image_flag_sets_saved_limit(family, tmp_path):
    torchvision_model = (
        make_small_rcnn(stages=(1,)) if family == "rcnn" else make_dense_model(family)
    )
    nopad.save(nopad.from_torchvision(torchvision_model), tmp_path / "pretrained")
    flags = ("--weights", tmp_path / "pretrained", "--detections-per-image", 190)
    assert (
        "Warning: " + str(tmp_path)
        not in run_nopad("train", *write_crowded_dataset(tmp_path, 180), *flags).stderr
    )
    detector = nopad.Detector(
        tmp_path / "run/model.safetensors", score_threshold=0, nms_threshold=1
    )
    assert len(detector(tmp_path / "0.png")[0]["boxes"]) == 190
