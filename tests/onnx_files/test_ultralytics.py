"""Compares imported Ultralytics exports with Ultralytics' `predict` on the `.pt` file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import nopad
from commands import SAMPLES, run_app, run_nopad

pytestmark = pytest.mark.cpu_only

REFERENCE_SCRIPT = Path(__file__).parents[1] / "support" / "ultralytics_reference.py"
SIZES = {"astronaut.png": (160, 160), "coffee.png": (107, 160), "chelsea.png": (160, 75)}
# A case is (Ultralytics model name, keyword arguments of `export`).
QUICK_CASES = [
    ("yolov8n", {"opset": 11, "simplify": False, "batch": 2}),
    ("yolo11n-seg", {"dynamic": True, "simplify": False}),
    ("yolo12n-obb", {}),
    ("yolo26n-pose", {"nms": False, "dynamic": True}),
    ("yolov8n-pose", {"nms": True, "conf": 0.3, "iou": 0.4, "max_det": 9, "agnostic_nms": True}),
]
MODEL_NAMES = ["yolov9t", "yolov9c-seg", "yolov10n"]
MODEL_NAMES += [
    f"yolo{version}n{task}"
    for version in ("v8", 11, 12, 26)
    for task in ("", "-seg", "-pose", "-obb")
]
ALL_CASES = [
    (model_name, {"dynamic": dynamic, "nms": nms})
    for model_name in MODEL_NAMES
    for dynamic in (False, True)
    for nms in (None, True, False)
    if nms is not False
    or model_name.startswith(("yolov10", "yolo26"))  # These have NMS-free heads.
]
ALL_CASES += [
    ("yolov9e", {"simplify": False}),
    ("yolov9e", {"dynamic": True}),
    ("yolo26n-p2", {"nms": False, "agnostic_nms": True}),
    ("yolo12n", {"dynamic": True, "simplify": False, "opset": 12}),
    ("yolo12n", {"batch": 3}),
    ("yolo11n-obb", {"nms": True, "opset": 13, "iou": 0.3}),
    ("yolo11n-seg", {"nms": True, "batch": 2, "simplify": False}),
    ("yolo11n", {"nms": True, "batch": 2, "dynamic": True}),
]


def load_images(max_size=160):
    images = []
    for name, size in SIZES.items():
        size = [max_size if length == 160 else length for length in size]
        image = nopad.read_image(SAMPLES / name)[None]
        images.append(F.interpolate(image, size, mode="bilinear", antialias=True)[0])
    return images


def export_and_predict(cases, directory, max_size=160):
    """Write N.pt, N.onnx and Ultralytics' N.predictions for case N, and return `directory`."""
    torch.save(load_images(max_size), directory / "images.pt")
    command = [sys.executable, REFERENCE_SCRIPT, directory, *map(json.dumps, cases)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=directory)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.fixture(scope="module")
def quick_exports(tmp_path_factory):
    return export_and_predict(
        [*QUICK_CASES, ("yolo11n", {"quantize": 16})], tmp_path_factory.mktemp("quick_exports")
    )


@pytest.fixture(scope="module")
def all_exports(tmp_path_factory):
    return export_and_predict(ALL_CASES, tmp_path_factory.mktemp("all"))


def assert_matches_predict(directory, case_index, box_atol=0.05, score_atol=1e-3):
    detector = nopad.Detector(directory / f"{case_index}.onnx")
    predictions = torch.load(directory / f"{case_index}.predictions")
    assert detector.class_names == ["cat", "café", "cup"]
    assert sum(len(result["scores"]) for result in predictions) >= 10
    for actual, expected in zip(
        detector(torch.load(directory / "images.pt")), predictions, strict=True
    ):
        assert len(actual["scores"]) == len(expected["scores"])
        if not len(actual["scores"]):
            continue
        # Detections with close scores may be in either order, so each is paired with the nearest.
        # The factor 99 makes labels and scores count as much as box coordinates.
        matching_features = (
            torch.column_stack([result["boxes"], 99 * result["labels"], 99 * result["scores"]])
            for result in (expected, actual)
        )
        nearest_indices = torch.cdist(*matching_features, 1).argmin(1)
        actual = {key: values[nearest_indices] for key, values in actual.items()}
        assert actual["labels"].equal(expected["labels"])
        torch.testing.assert_close(actual["scores"], expected["scores"], rtol=0, atol=score_atol)
        for key in expected.keys() & {"boxes", "rotated_boxes"}:
            torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=box_atol)
        if "rotated_boxes" in expected:
            torch.testing.assert_close(
                *(result["rotated_boxes"][:, 4] for result in (actual, expected)),
                rtol=0,
                atol=score_atol,
            )
        if "keypoints" in expected:
            points, visibility = expected["keypoints"].split(2, 2)
            torch.testing.assert_close(actual["keypoints"][..., :2], points, rtol=0, atol=box_atol)
            torch.testing.assert_close(
                actual["keypoints_scores"].sigmoid(), visibility[..., 0], rtol=0, atol=score_atol
            )
        if "masks" in expected:
            actual_masks = actual["masks"].flatten(1) > 0.5
            expected_masks = expected["masks"].flatten(1)
            # If a box edge is on a pixel's center, rounding decides whether that pixel is cropped.
            rounded_boxes = [(result["boxes"] - 0.5).ceil() for result in (actual, expected)]
            has_ambiguous_crop = rounded_boxes[0].ne(rounded_boxes[1]).any(1)
            assert has_ambiguous_crop.sum() <= 1
            intersections = (actual_masks & expected_masks).sum(1)
            unions = (actual_masks | expected_masks).sum(1)
            assert (intersections >= 0.98 * unions)[~has_ambiguous_crop].all()


@pytest.mark.parametrize("case_index", range(len(QUICK_CASES)), ids=map(str, QUICK_CASES))
def test_export_matches_ultralytics_predict(quick_exports, case_index):
    assert_matches_predict(quick_exports, case_index)


@pytest.mark.sweep
@pytest.mark.parametrize("case_index", range(len(ALL_CASES)), ids=map(str, ALL_CASES))
def test_all_versions_and_tasks_match_ultralytics_predict(all_exports, case_index):
    assert_matches_predict(all_exports, case_index)


@pytest.mark.sweep
def test_stride_64_export_matches_ultralytics_predict(tmp_path):
    assert_matches_predict(export_and_predict([("yolov8n-p6", {})], tmp_path, max_size=192), 0)


def test_float16_export_is_close_to_ultralytics_predict(quick_exports):
    predictions = torch.load(quick_exports / f"{len(QUICK_CASES)}.predictions")
    for actual, expected in zip(
        nopad.Detector(quick_exports / f"{len(QUICK_CASES)}.onnx")(load_images()),
        predictions,
        strict=True,
    ):
        confident_boxes = expected["boxes"][expected["scores"] > 0.35]
        assert torch.cdist(confident_boxes, actual["boxes"], torch.inf).amin(1).median() < 0.5


def test_convert_keeps_license(quick_exports, tmp_path):
    assert (
        run_nopad("convert", quick_exports / "0.onnx", "--output", tmp_path / "model").returncode
        == 0
    )
    assert nopad._C.ModelFile.read(tmp_path / "model").metadata["license"].startswith("AGPL-3.0")


def test_pt_file_is_rejected_with_export_hint(quick_exports, tmp_path):
    with pytest.raises(ValueError, match=r"yolo export model=FILE\.pt format=onnx"):
        nopad.Detector(quick_exports / "0.pt")
    assert (
        "yolo export" in run_app("--model", quick_exports / "0.pt", SAMPLES / "coffee.png").stderr
    )
    assert (
        "yolo export"
        in run_nopad("convert", quick_exports / "0.pt", "--output", tmp_path / "model").stderr
    )
