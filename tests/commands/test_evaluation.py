"""Compares `nopad evaluate` with pycocotools on the results of the detect commands."""

import json

import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import nopad
from commands import data_flags, run_nopad
from models import make_small_rcnn

CLASS_NAMES = ["background", "pot", "can", "hose"]


def run_evaluate(directory, *flags):
    result = run_nopad("evaluate", "--json", directory / "scores.json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads((directory / "scores.json").read_text())


def write_noise_image(file, size=(150, 200)):
    file.parent.mkdir(exist_ok=True)
    Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy()).save(file)


def make_coco_from_detections(directory, model, file_names):
    """Return a COCO document of the model's detections, where category id = 4 - class label."""
    files = [directory / name for name in file_names]
    run_nopad("detect", "--model", model, "--json", directory / "detections.json", *files)
    document = {"info": {}, "images": [], "annotations": []}
    document["categories"] = [
        {"id": 4 - label, "name": name} for label, name in enumerate(CLASS_NAMES) if label
    ]
    for image_index, entry in enumerate(json.loads((directory / "detections.json").read_text())):
        size = {key: entry[key] for key in ("width", "height")}
        document["images"].append(
            {"id": image_index + 10, "file_name": file_names[image_index], **size}
        )
        for detection in entry["detections"]:
            x1, y1, x2, y2 = detection["box"]
            annotation = {
                "image_id": image_index + 10,
                "category_id": 4 - detection["label"],
                "iscrowd": 0,
            }
            annotation |= {
                "id": len(document["annotations"]) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            if "mask" in detection:
                annotation |= {
                    "segmentation": detection["mask"],
                    "area": int(coco_mask.area(detection["mask"])),
                }
            document["annotations"].append(annotation)
    return document


def test_evaluate_matches_pycocotools_on_coco_results(detect, tmp_path):
    torchvision_model = make_small_rcnn(stages=(1, 2), heads=["mask"])
    torchvision_model.roi_heads.mask_predictor[-1].bias.data.zero_()
    nopad.save(nopad.from_torchvision(torchvision_model), model := tmp_path / "model", CLASS_NAMES)
    file_names = ["a/1.png", "b/1.png", "b/2.png"]
    for name, size in zip(file_names, [(150, 200), (400, 500), (900, 700)], strict=True):
        write_noise_image(tmp_path / name, size)
    document = make_coco_from_detections(tmp_path, model, file_names)
    del document["annotations"][::3]
    for annotation in document["annotations"][::4]:
        annotation["bbox"][2] *= 0.7
    document["annotations"][5]["iscrowd"] = 1
    dataset_flags = data_flags(tmp_path, document)
    metrics = run_evaluate(tmp_path, "--model", model, *dataset_flags)

    flags = ("--model", model, "--format", "coco", "--annotations", dataset_flags[-1])
    results = detect(*flags, tmp_path / "a", tmp_path / "b").entries
    for iou_type, metric_prefix in (("bbox", ""), ("segm", "mask_")):
        ground_truth = COCO(dataset_flags[-1])
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        assert all(0 < value < 1 for value in evaluator.stats[:5])
        keys = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
        actual = [
            -1 if metrics[metric_prefix + key] is None else metrics[metric_prefix + key]
            for key in keys
        ]
        assert actual == pytest.approx(evaluator.stats[:6].tolist(), abs=1e-9)


def test_detect_rejects_duplicate_coco_image_id(detect, tmp_path):
    for name in ("a/0001.png", "b/1.png", "b/2.png"):
        write_noise_image(tmp_path / name)
    result = detect("--format", "coco", "--threshold", "0", tmp_path / "a", tmp_path / "b")
    assert (result.returncode, result.stdout.count("\n")) == (1, 2)
    assert result.stderr.startswith(f"{tmp_path}/b/1.png: image id 1 is already used by")
    assert [entry["image_id"] for entry in result.entries].count(1) <= 100


def test_evaluate_scores_more_than_100_objects_per_class(tmp_path):
    torchvision_model = make_small_rcnn(
        stages=(1, 2), rpn_pre_nms_top_n_test=900, rpn_post_nms_top_n_test=600
    )
    torchvision_model.roi_heads.detections_per_img = 150
    torchvision_model.roi_heads.box_predictor.cls_score.bias.data[1] = 5
    model = nopad.from_torchvision(torchvision_model)
    nopad.save(model, tmp_path / "model", CLASS_NAMES)
    write_noise_image(tmp_path / "a.png")
    document = make_coco_from_detections(tmp_path, tmp_path / "model", ["a.png"])
    assert [annotation["category_id"] for annotation in document["annotations"]] == [3] * 150
    flags = ("--model", tmp_path / "model", *data_flags(tmp_path, document))
    assert run_evaluate(tmp_path, *flags)["AP"] == pytest.approx(1)
    torchvision_model.roi_heads.detections_per_img = 100
    nopad.save(model, tmp_path / "model", CLASS_NAMES)
    assert "has 150 objects, but the model gave" in run_nopad("evaluate", *flags).stderr


def test_evaluate_matches_classes_by_id_or_fails_if_model_has_no_class_names(tmp_path):
    torchvision_model = make_small_rcnn(stages=(1, 2))
    nopad.save(nopad.from_torchvision(torchvision_model), model := tmp_path / "model")
    write_noise_image(tmp_path / "set/a.png", (200, 200))
    document = make_coco_from_detections(tmp_path, model, ["set/a.png"])
    lines = []
    for annotation in document["annotations"]:
        annotation["category_id"] = label = 4 - annotation["category_id"]
        x, y, w, h = (value / 200 for value in annotation["bbox"])
        lines.append(f"{label - 1} {x + w / 2} {y + h / 2} {w} {h}\n")
    assert run_evaluate(tmp_path, "--model", model, *data_flags(tmp_path, document))["AP50"] == 1
    (tmp_path / "set/a.txt").write_text("".join(lines))
    (tmp_path / "set/classes.txt").write_text("pot\ncan\nhose\n")
    yolo_flags = ("--model", model, "--images", tmp_path / "set", "--annotations", tmp_path / "set")
    assert run_evaluate(tmp_path, *yolo_flags)["AP50"] == 1

    (tmp_path / "set/classes.txt").write_text("pot\ncan\nhose\nrake\n")
    assert "has no class names" in run_nopad("evaluate", *yolo_flags).stderr
    document["categories"][0]["id"] = document["annotations"][0]["category_id"] = 0
    del document["annotations"][1:]
    result = run_nopad("evaluate", "--model", model, *data_flags(tmp_path, document))
    assert "has no class names" in result.stderr
