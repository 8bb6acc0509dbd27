"""Compares YOLOv5n and YOLOX-Nano with ONNX Runtime followed by their authors' decoding."""

import json

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import batched_nms, box_convert

import nopad
from commands import SAMPLES, run_nopad
from models import assert_same_detections
from single_level_yolo import assert_same_scores

pytestmark = pytest.mark.cpu_only


def postprocess(predictions):
    """Apply NMS to `predictions` [anchors, (cx, cy, w, h, objectness, class scores...)]."""
    scores, labels = (predictions[:, 4:5] * predictions[:, 5:]).max(1)
    boxes = box_convert(predictions[:, :4], "cxcywh", "xyxy")[scores > 0.25]
    scores, labels = scores[scores > 0.25], labels[scores > 0.25]
    keep = batched_nms(boxes, scores, labels, 0.45)
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def load_square_images(size):
    images = (nopad.read_image(SAMPLES / name)[None] for name in ("astronaut.png", "coffee.png"))
    return [F.interpolate(image, (size, size), mode="bilinear")[0] for image in images]


def run_onnx_runtime(file, image):
    outputs = onnxruntime.InferenceSession(file).run(None, {"images": image[None].numpy()})
    return torch.tensor(outputs[0][0])


def test_yolov5_matches_onnx_runtime(real_data):
    file, images = real_data / "models/yolov5n.onnx", load_square_images(640)
    expected = [postprocess(run_onnx_runtime(file, image / 255)) for image in images]
    expected = [result | {"boxes": result["boxes"].clamp(0, 640)} for result in expected]
    assert_same_detections((detector := nopad.Detector(file))(images), expected)
    assert detector.class_names[expected[0]["labels"][0]] == "person"
    with pytest.raises(ValueError, match=r"export\.py --weights FILE\.pt --include onnx"):
        nopad.Detector(file.with_suffix(".pt"))


def test_yolov5_validation_uses_multi_label_nms(real_data):
    file, (image, _) = real_data / "models/yolov5n.onnx", load_square_images(640)
    predictions = run_onnx_runtime(file, image / 255)
    scores = predictions[:, 4:5] * predictions[:, 5:]
    anchor_indices, labels = (scores > 0.001).nonzero().T
    boxes, scores = (
        box_convert(predictions[anchor_indices, :4], "cxcywh", "xyxy"),
        scores[anchor_indices, labels],
    )
    keep = batched_nms(boxes, scores, labels, 0.6)[:300]
    native_detector = nopad.Detector(file).native.for_measuring_ap()
    (actual,) = native_detector(nopad.ImageBatch.from_list([image]))
    assert_same_scores(actual, {"scores": scores[keep], "labels": labels[keep]})


@pytest.mark.filterwarnings("ignore:.*80 classes")
def test_yolox_matches_onnx_runtime(real_data):
    file, images, expected = real_data / "models/yolox_nano.onnx", load_square_images(416), []
    grid_xy_stride = torch.tensor(
        [
            (x, y, stride)
            for stride in (8, 16, 32)
            for y in range(416 // stride)
            for x in range(416 // stride)
        ]
    )
    for predictions in (run_onnx_runtime(file, image.flip(0).float()) for image in images):
        predictions[:, :4] = (
            torch.cat([predictions[:, :2] + grid_xy_stride[:, :2], predictions[:, 2:4].exp()], 1)
            * grid_xy_stride[:, 2:]
        )
        expected.append(postprocess(predictions))
    assert_same_detections(nopad.Detector(file)(images), expected)


def test_detector_rejects_fastest_det_head(real_data):
    with pytest.raises(ValueError, match=r"unknown or edited.*try nopad\.Network"):
        nopad.Detector(real_data / "models/FastestDet.onnx")


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "expected_ap"), [("yolov5n", 0.289), ("yolox_nano", 0.286)])
def test_coco_ap_matches_original_pipeline(real_data, tmp_path, name, expected_ap):
    annotations_path, file = real_data / "coco/instances_val.json", tmp_path / "model.safetensors"
    run_nopad("convert", real_data / f"models/{name}.onnx", "--output", file)
    validation_metrics = nopad.evaluate(
        file, images=real_data / "coco/images", annotations=annotations_path
    )
    # `expected_ap` was measured with the inference thresholds, so remove evaluation's overrides.
    converted = nopad._C.ModelFile.read(file)
    config = json.loads(converted.metadata["config"])
    del config["validation"]
    file = nopad._C.ModelFile(
        converted.metadata | {"config": json.dumps(config)}, converted.tensors
    )
    metrics = nopad.evaluate(file, images=real_data / "coco/images", annotations=annotations_path)
    assert validation_metrics["AP"] > metrics["AP"]
    assert metrics["AP"] == pytest.approx(expected_ap, abs=0.005)
    int8_metrics = nopad.evaluate(
        file, images=real_data / "coco/images", annotations=annotations_path, precision="int8"
    )
    assert 0 < abs(int8_metrics["AP"] - metrics["AP"]) < 0.01
