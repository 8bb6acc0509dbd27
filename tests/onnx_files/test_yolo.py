"""Tests of an imported YOLO with `Detector`, tiling, drawing and the commands."""

import json
import pickle
from functools import partial
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools import mask as coco_masks
from torchvision.ops import batched_nms, box_convert

import nopad
from commands import data_flags, run_app, run_nopad, write_squares
from models import assert_same_detections
from query_models import make_smooth_images
from tiny_yolo import CLASS_NAMES, EXTRA_CHANNELS, IMAGE_SIZE, TinyYolo, export_tiny_yolo

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIZES = [(96, 96), (41, 96), (96, 70)]


@pytest.fixture(scope="module")
def onnx_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yolo")
    return {task: export_tiny_yolo(directory / f"{task}.onnx", task) for task in EXTRA_CHANNELS}


@torch.no_grad()
def detect_reference(image):
    """Pad an image that needs no resizing to a multiple of 32, and decode it in torch."""
    height, width = image.shape[1:]
    pad_y, pad_x = -height % 32, -width % 32
    pads = (pad_x // 2, pad_x - pad_x // 2, pad_y // 2, pad_y - pad_y // 2)
    predictions = TinyYolo()(F.pad(image, pads, value=114)[None] / 255)[0].T
    scores, labels = predictions[:, 4:].max(1)
    boxes = box_convert(predictions[:, :4], "cxcywh", "xyxy")
    keep = batched_nms(boxes, scores, labels, 0.7)
    keep = keep[scores[keep] > 0.25]
    boxes = (boxes - torch.tensor(pads[::2] * 2)).clamp(
        torch.zeros(4), torch.tensor([width, height] * 2)
    )
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def test_static_export_runs_at_each_image_size(onnx_paths):
    images = make_smooth_images(SIZES)
    expected = list(map(detect_reference, images))
    assert_same_detections(nopad.Detector(onnx_paths["detect"])(images), expected)
    assert_same_detections(
        nopad.Detector(FIXTURES / "version_3_yolo_detect.safetensors")(images), expected
    )


def test_boxes_are_scaled_to_original_image(onnx_paths):
    detector, (image,) = nopad.Detector(onnx_paths["detect"]), make_smooth_images([(41, 96)])
    (result,) = detector(image)
    (upscaled_result,) = detector(image.repeat_interleave(3, 1).repeat_interleave(3, 2))
    torch.testing.assert_close(upscaled_result["boxes"], 3 * result["boxes"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("task", EXTRA_CHANNELS)
def test_results_are_bitwise_invariant_to_batch_threads_and_pickling(onnx_paths, task):
    images = make_smooth_images([*SIZES, (300, 200), (5, 400)])
    detector = nopad.Detector(onnx_paths[task], threads=2)
    batched = detector(images)
    assert sum(len(result["scores"]) for result in batched) > 20
    fixture_detector = nopad.Detector(FIXTURES / f"version_3_yolo_{task}.safetensors")
    torch.testing.assert_close(fixture_detector(images), batched, rtol=0, atol=1e-3)
    for variant in (
        nopad.Detector(onnx_paths[task], threads=1),
        pickle.loads(pickle.dumps(detector)),
    ):
        torch.testing.assert_close([variant(image)[0] for image in images], batched, rtol=0, atol=0)


@pytest.mark.parametrize("task", EXTRA_CHANNELS)
def test_empty_result_has_all_fields(onnx_paths, task):
    detector, images = nopad.Detector(onnx_paths[task]), make_smooth_images(SIZES[:2])
    for nonempty, empty in zip(detector(images), detector(images, score_threshold=1), strict=True):
        assert {key: (0, *values.shape[1:]) for key, values in nonempty.items()} == {
            key: values.shape for key, values in empty.items()
        }


@pytest.mark.parametrize("task", EXTRA_CHANNELS)
def test_cpp_app_on_converted_model_matches_python(onnx_paths, task, tmp_path):
    (image,), file, image_path = (
        make_smooth_images([(150, 230)]),
        tmp_path / "model",
        tmp_path / "a.png",
    )
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(image_path)
    assert run_nopad("convert", onnx_paths[task], "--output", file).returncode == 0
    assert (
        run_app(
            "--model", file, image_path, "--json", tmp_path / "cpp.json", "--draw", tmp_path
        ).returncode
        == 0
    )
    assert (
        run_nopad(
            "detect", "--model", onnx_paths[task], image_path, "--json", tmp_path / "python.json"
        ).returncode
        == 0
    )
    (entry,), (python_entry,) = (
        json.loads((tmp_path / name).read_text()) for name in ("cpp.json", "python.json")
    )
    (result,), detections = nopad.Detector(onnx_paths[task])(image), entry["detections"]
    assert entry == python_entry
    assert [detection["box"] for detection in detections] == result["boxes"].tolist()
    assert [detection["name"] for detection in detections] == [
        CLASS_NAMES[label] for label in result["labels"]
    ]
    if task == "obb":
        assert [detection["rotated_box"] for detection in detections] == result[
            "rotated_boxes"
        ].tolist()
    if task == "segment":
        pasted = torch.stack(
            [torch.tensor(coco_masks.decode(detection["mask"])) for detection in detections]
        ).bool()
        expected_masks = result["masks"][:, 0] > 0.5
        assert (pasted & expected_masks).sum() > 0.98 * (pasted | expected_masks).sum()


def test_draw_outlines_rotated_box():
    result = {"boxes": [[16, 16, 84, 84]], "rotated_boxes": [[50, 50, 80, 16, torch.pi / 4]]}
    drawing = nopad.draw(torch.zeros(3, 100, 100, dtype=torch.uint8), result)
    on_edge, on_enclosing_box, at_center = (
        drawing.getpixel(point) for point in ((56, 44), (84, 50), (50, 50))
    )
    assert (any(on_edge), any(on_enclosing_box), any(at_center)) == (True, False, False)


@pytest.mark.parametrize("task", EXTRA_CHANNELS)
def test_tile_detections_match_cropped_image(onnx_paths, task):
    """The last tile of this image is 96 x 96, and starts at (72, 72)."""
    (image,) = make_smooth_images([(168, 168)])
    (tiled,) = nopad.Detector(onnx_paths[task], tile=IMAGE_SIZE, score_threshold=0.1)(image)
    (cropped,) = nopad.Detector(onnx_paths[task], compact_masks=True, score_threshold=0.1)(
        image[:, 72:, 72:]
    )
    cropped["boxes"] += 72
    is_outside_overlap = (cropped["boxes"][:, :2] > 110).all(1)
    distances, nearest_indices = torch.cdist(
        cropped["boxes"][is_outside_overlap], tiled["boxes"], 1
    ).min(1)
    is_kept = distances < 1e-3
    assert is_kept.sum() >= max(len(is_kept) / 2, 1)
    for key in cropped.keys() & {"keypoints", "rotated_boxes"}:
        cropped[key][..., :2] += 72
    for key, values in cropped.items():
        torch.testing.assert_close(
            tiled[key][nearest_indices[is_kept]], values[is_outside_overlap][is_kept]
        )


def test_detector_options_override_framework_defaults(onnx_paths):
    (image,) = make_smooth_images([(64, 192)])
    assert_same_detections(
        nopad.Detector(onnx_paths["detect"], max_size=192)(image), [detect_reference(image)]
    )
    assert (
        len(nopad.Detector(onnx_paths["detect"], detections_per_image=3)(image)[0]["scores"]) == 3
    )
    exact, fast = (
        nopad.Detector(onnx_paths["detect"], precision=name)(image)[0] for name in ("exact", "fast")
    )
    torch.testing.assert_close(fast["scores"][:3], exact["scores"][:3], rtol=0, atol=0.01)


def test_evaluate_accepts_boxes_and_rejects_rotated_boxes(onnx_paths, tmp_path):
    data = data_flags(tmp_path, write_squares(tmp_path))
    assert "AP50" in run_nopad("evaluate", "--model", onnx_paths["detect"], *data).stdout
    assert "rotated boxes" in run_nopad("evaluate", "--model", onnx_paths["obb"], *data).stderr
    assert run_nopad(
        "evaluate", "--model", onnx_paths["detect"], *data, "--json", onnx_paths["detect"]
    ).returncode


@pytest.mark.parametrize("task", EXTRA_CHANNELS)
def test_task_is_inferred_without_metadata(onnx_paths, task, tmp_path):
    model, stripped_path, images = (
        onnx.load(onnx_paths[task]),
        tmp_path / "stripped.onnx",
        make_smooth_images(SIZES),
    )
    del model.metadata_props[:]
    onnx.save(model, stripped_path)
    torch.testing.assert_close(
        nopad.Detector(stripped_path)(images), nopad.Detector(onnx_paths[task])(images)
    )
    convert_args = ("convert", stripped_path, "--output", tmp_path / "model", "--class-names")
    assert "2 classes and no background, but 3 names" in run_nopad(*convert_args, *"abc").stderr
    assert run_nopad(*convert_args, *"ab").returncode == 0
    assert nopad.Detector(tmp_path / "model").class_names == ["a", "b"]


@pytest.mark.parametrize("run", [run_app, partial(run_nopad, "detect")], ids=["C++", "Python"])
def test_profile_lists_layers_that_sum_to_total(run, tmp_path):
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE)).save(image_path := tmp_path / "a.png")
    result = run("--model", FIXTURES / "version_3_yolo_detect.safetensors", "--profile", image_path)
    *layer_lines, total_line, overhead_line = result.stderr.split("Layer\n")[1].splitlines()
    assert (total_line.split()[-2:], "Outside the network" in overhead_line) == (
        ["All", "layers"],
        True,
    )
    milliseconds = [float(line.split()[0]) for line in layer_lines]
    assert sum(milliseconds) == pytest.approx(
        float(total_line.split()[0]), abs=0.001 * len(layer_lines)
    )
    (stem_columns,) = (line.split() for line in layer_lines if "conv2d 4x4/4 12>8" in line)
    # Column 2 is the memory traffic in MB: the float32 input, output and weights.
    assert float(stem_columns[2]) == round(4 * (48 * 48 * 12 + 12 * 12 * 8 + 16 * 12 * 8) / 1e6, 2)
