"""Tests `nopad evaluate --against`, which uses another precision's detections as ground truth."""

import json
import shutil

import pytest
from PIL import Image

import nopad
from commands import SAMPLES, run_nopad
from nopad._evaluation import comparison

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for name in ("astronaut.png", "camera.png", "rocket.jpg"):
        shutil.copy(SAMPLES / name, directory)
    return directory


def test_against_reports_metrics_and_times_without_labels(image_directory, tmp_path):
    output_flags = ("--json", tmp_path / "scores.json", "--report", tmp_path / "report")
    result = run_nopad(
        "evaluate",
        "--images",
        image_directory,
        "--precision",
        "int8",
        "--against",
        "exact",
        *output_flags,
    )
    assert result.returncode == 0, result.stderr
    metrics = json.loads(output_flags[1].read_text())
    reference_detections = nopad.Detector(score_threshold=0.5)(sorted(image_directory.iterdir()))
    assert (
        metrics["classes"]["person"]["objects"]
        == sum(len(result["boxes"]) for result in reference_detections)
        > 0
    )
    assert metrics["AP50"] == pytest.approx(1)
    assert metrics["AP"] > 0.9
    assert list(metrics["milliseconds"]) == ["exact", "int8"]
    for name, milliseconds in metrics["milliseconds"].items():
        assert f"{name:20}{milliseconds:.1f} ms for an image" in result.stdout
    assert (tmp_path / "report/report.html").exists()


def test_against_lowers_ap_for_shifted_boxes(image_directory, monkeypatch):
    """A shift by 1/7 of the width gives an IoU of 3/4, which passes 5 or 6 of COCO's 10 cutoffs."""
    predict_dataset = comparison.predict_dataset

    def shift_boxes(*arguments):
        expected, actual = predict_dataset(*arguments)
        for record in actual.records:
            record["bbox"][0] += record["bbox"][2] / 7
        return expected, actual

    monkeypatch.setattr(comparison, "predict_dataset", shift_boxes)
    metrics = nopad.evaluate(images=image_directory, precision="fast", against="exact")
    assert 0.49 < metrics["AP"] < 0.61


@pytest.mark.parametrize(
    ("task", "metric_name"), [("segment", "mask_AP"), ("pose", "keypoint_AP"), ("obb", "AP")]
)
def test_against_supports_masks_keypoints_and_rotated_boxes(
    image_directory, monkeypatch, pytestconfig, task, metric_name
):
    monkeypatch.setattr(comparison, "_MIN_SCORE", 0.25)
    model = pytestconfig.rootpath / f"tests/fixtures/version_3_yolo_{task}.safetensors"
    assert (
        nopad.evaluate(model, images=image_directory, precision="fast", against="exact")[
            metric_name
        ]
        > 0.8
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--against exact needs another --precision"),
        (("--precision", "int8", "--annotations", "val.json"), "and no labels"),
        (("--precision", "int8", "--images", "absent"), "absent: no such directory"),
        (("--precision", "int8", "--images", "empty"), "empty: the directory has no images"),
        (("--precision", "int8"), "the model detects nothing"),
    ],
)
def test_against_rejects_invalid_flags(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    Image.new("RGB", (64, 64)).save("black.png")
    result = run_nopad("evaluate", "--images", ".", "--against", "exact", *flags)
    assert result.returncode == 1
    assert message in result.stderr
