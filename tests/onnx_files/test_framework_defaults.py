"""An imported YOLO has the default thresholds and limits of its exporter, and its class names."""

import json

import pytest
import torch
from PIL import Image

import nopad
from commands import data_flags, run_nopad
from single_level_yolo import (
    SingleLevelYolo,
    assert_same_scores,
    decode_output,
    export_yolo,
    make_image,
)

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("metadata", "nms_threshold", "max_detections"),
    [
        ({}, 0.7, 300),
        ({"author": "Ultralytics", "version": "8.4.190"}, 0.7, 300),
        ({"author": "Ultralytics", "version": "8.4.255"}, 0.5, 1000),
        ({"author": "Ultralytics", "version": "8.10.0.dev1"}, 0.5, 1000),
        ({"author": "Someone", "version": "9.0.0"}, 0.7, 300),
    ],
    ids=str,
)
def test_nms_defaults_match_ultralytics_release(tmp_path, metadata, nms_threshold, max_detections):
    module, image = SingleLevelYolo(distance=2), make_image(size=(256, 256))
    path = export_yolo(tmp_path / "model.onnx", module, **metadata)
    expected = decode_output(module(image[None] / 255)[0], nms_threshold, max_detections)
    assert len(expected["scores"]) >= 300
    assert_same_scores(nopad.Detector(path, max_size=256)(image)[0], expected)


def test_max_size_is_rounded_up_to_stride(tmp_path):
    module, image = SingleLevelYolo(), make_image(size=(96, 96))
    detector = nopad.Detector(export_yolo(tmp_path / "model.onnx", module), max_size=70)
    assert_same_scores(detector(image)[0], decode_output(module(image[None] / 255)[0]))


def write_coco_annotations(directory, image, detections, categories):
    """Write `detections` as ground truth. `categories[label]` is a (category id, name) pair."""
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(directory / "a.png")
    boxes = detections["boxes"].clamp(0, len(image[0])).tolist()
    annotations = [
        {"image_id": 1, "category_id": categories[label][0], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for (x1, y1, x2, y2), label in zip(boxes, detections["labels"].tolist(), strict=True)
    ]
    document = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}
    document["categories"] = [{"id": id, "name": name} for id, name in categories]
    return data_flags(directory, document)


def run_evaluate(directory, *args):
    result = run_nopad("evaluate", *args, "--json", directory / "scores.json")
    assert result.returncode == 0, result.stderr
    return json.loads((directory / "scores.json").read_text()) | {"stderr": result.stderr}


def test_evaluate_uses_ultralytics_validation_settings(tmp_path):
    """Ultralytics validates with multi-label NMS at an IoU threshold of 0.7."""
    module, image = SingleLevelYolo(distance=2), make_image()
    path = export_yolo(tmp_path / "a.onnx", module, version="8.4.277", names=["cat", "dog"])
    expected = decode_output(
        module(image[None] / 255)[0],
        nms_threshold=0.7,
        limit=300,
        score_threshold=0.001,
        multi_label=True,
    )
    args = (
        "--model",
        path,
        *write_coco_annotations(tmp_path, image, expected, [(5, "cat"), (6, "dog")]),
    )
    assert run_evaluate(tmp_path, *args)["AP"] == pytest.approx(1)
    metrics = run_evaluate(tmp_path, *args, "--classes", "Dog")
    assert (metrics["AP"], list(metrics["classes"])) == (pytest.approx(1), ["dog"])
    assert run_evaluate(tmp_path, *args, "--class-agnostic-nms")["AP"] < 0.9


@pytest.mark.parametrize(
    ("options", "object_count", "nms_threshold", "max_detections"),
    [
        ({}, 300, 0.7, 300),
        ({}, 301, 0.7, 1000),
        ({"nms_threshold": 0.4, "detections_per_image": 350}, 0, 0.4, 350),
    ],
    ids=str,
)
def test_options_and_object_count_override_validation_settings(
    tmp_path, options, object_count, nms_threshold, max_detections
):
    module, image = SingleLevelYolo(distance=2), make_image(size=(256, 256))
    path = export_yolo(tmp_path / "model.onnx", module, version="8.4.277")
    native_detector = nopad.Detector(path, max_size=256, **options).native.for_measuring_ap(
        object_count
    )
    output = module(image[None] / 255)[0]
    expected = decode_output(
        output, nms_threshold, max_detections, score_threshold=0.001, multi_label=True
    )
    assert_same_scores(native_detector(nopad.ImageBatch.from_list([image]))[0], expected)


@pytest.mark.parametrize("name", ["yolox_nano.onnx", "yolox_nano_23a20ff.safetensors"])
def test_evaluate_maps_80_unnamed_classes_to_coco(real_data, tmp_path, recwarn, name):
    document = json.loads((real_data / "coco/instances_val.json").read_text())
    document["images"] = document["images"][:6]
    image_ids = {image["id"] for image in document["images"]}
    document["annotations"] = [
        entry for entry in document["annotations"] if entry["image_id"] in image_ids
    ]
    args = ("--images", real_data / "coco/images", *data_flags(tmp_path, document)[2:])
    metrics = run_evaluate(tmp_path, "--model", real_data / "models" / name, *args)
    assert metrics["AP"] > 0.25
    assert "COCO's" in metrics["stderr"] + "".join(str(warning.message) for warning in recwarn)


def test_import_assigns_coco_names_to_80_unnamed_classes(tmp_path):
    path, output = export_yolo(tmp_path / "model.onnx", SingleLevelYolo(80)), tmp_path / "model"
    assert "they get COCO's" in run_nopad("convert", path, "--output", output).stdout
    with pytest.warns(UserWarning, match="they get COCO's"):
        detector = nopad.Detector(path)
    for names in (detector.class_names, nopad.Detector(output).class_names):
        assert (names[0], names[11], names[79]) == ("person", "stop sign", "toothbrush")

    # YOLO annotations without a class list are matched by index.
    (detections,) = detector(image := make_image())
    write_coco_annotations(tmp_path, image, detections, [(label, "") for label in range(80)])
    x1, y1, x2, y2 = (detections["boxes"][0] / 64).tolist()
    line = f"{detections['labels'][0]} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}"
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text(line)
    args = ("--model", output, "--images", tmp_path, "--annotations", tmp_path / "labels")
    assert run_evaluate(tmp_path, *args)["AP"] == pytest.approx(1)


@pytest.mark.parametrize("category_ids", [[1, 2], [0, 1, 2], [1]], ids=str)
def test_evaluate_requires_class_names_if_category_ids_differ_from_class_indices(
    tmp_path, category_ids
):
    path, image = export_yolo(tmp_path / "model.onnx", SingleLevelYolo()), make_image()
    (detections,) = nopad.Detector(path)(image)
    detections = {key: values[detections["labels"] == 0] for key, values in detections.items()}
    categories = list(
        zip(sorted(category_ids, key=lambda id: id != 1), ["cat", "dog", "pet"], strict=False)
    )
    args = ("--model", path, *write_coco_annotations(tmp_path, image, detections, categories))
    result = run_nopad("evaluate", *args)
    assert (result.returncode != 0, "--class-names" in result.stderr) == (True, True)
    (class_names_path := tmp_path / "names.yaml").write_text("names: [cat, dog]")
    assert run_evaluate(tmp_path, *args, "--class-names", class_names_path)["AP"] > 0.5
    run_nopad("evaluate", *args, "--class-names", class_names_path, "--json", class_names_path)
    assert class_names_path.read_text() == "names: [cat, dog]"


@pytest.mark.parametrize(
    "names", [{label: f"class{label}" for label in range(999)}, ["a", "b", "c"], "f()"], ids=len
)
def test_class_names_option_overrides_metadata(tmp_path, names):
    path, output = export_yolo(tmp_path / "a.onnx", SingleLevelYolo(), names=names), tmp_path / "a"
    (class_names_path := tmp_path / "classes.txt").write_text("\ufeffcat\r\nbig dog\r\n")
    assert (
        run_nopad("convert", path, "--output", output, "--class-names", class_names_path).returncode
        == 0
    )
    assert nopad.Detector(output).class_names == ["cat", "big dog"]
    assert nopad.Detector(path, class_names=class_names_path).class_names == ["cat", "big dog"]
    assert nopad.Detector(path, class_names=["x", "y"]).class_names == ["x", "y"]


def test_wrong_name_count_error_mentions_metadata(tmp_path):
    placeholder_names = {label: f"class{label}" for label in range(999)}
    path = export_yolo(tmp_path / "a.onnx", SingleLevelYolo(), names=placeholder_names)
    assert nopad.Detector(path).class_names == ["0", "1"]
    with pytest.raises(
        ValueError, match="2 classes and no background, but 3 names are in the metadata"
    ):
        nopad.Detector(export_yolo(path, SingleLevelYolo(), names=["a", "b", "c"]))


@pytest.mark.parametrize("zeroed_label", [None, 1, 121, 298])
def test_detector_rejects_graph_that_zeroes_one_class_score(tmp_path, zeroed_label):
    class_factors = torch.tensor([float(label != zeroed_label) for label in range(300)])[:, None]
    module = SingleLevelYolo(300, edit=lambda scores: scores * class_factors)
    path = export_yolo(tmp_path / "model.onnx", module)
    if zeroed_label is None:
        assert len(nopad.Detector(path).class_names) == 300
    else:
        with pytest.raises(ValueError, match="unknown or edited"):
            nopad.Detector(path)
