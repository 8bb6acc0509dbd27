"""Tests the per-class metrics, and the HTML and CSV reports."""

import csv
import json
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert, box_iou

import nopad
from commands import data_flags, run_nopad
from models import make_small_rcnn
from nopad._evaluation.error_analysis import MatchResult, compute_confusion_matrix

# These names test HTML and CSV escaping.
CLASS_NAMES = ["background", '<b>&"', "=1+1", "</title><script>document.title = 'run'</script>$_"]
IMAGE_NAMES = ['<img src=x>".png', "b.png", "c.png"]


@pytest.fixture(scope="module")
def evaluation_run(tmp_path_factory):
    """Evaluate a model on labels that agree with two thirds of its detections.

    Return (directory, COCO ground truth, detections in COCO results format, metrics).
    """
    torch.manual_seed(0)
    directory, source_model = tmp_path_factory.mktemp("scene"), make_small_rcnn(stages=(1, 2))
    source_model.roi_heads.box_predictor.cls_score.weight.data *= 0.3
    nopad.save(nopad.from_torchvision(source_model), directory / "model", CLASS_NAMES)
    coco_document = {"info": {}, "images": [], "annotations": []}
    coco_document["categories"] = [
        {"id": label, "name": name} for label, name in enumerate(CLASS_NAMES) if label
    ]
    coco_results = []
    for image_id, name in enumerate(IMAGE_NAMES, 1):
        pixels = torch.randint(256, (150, 200, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(directory / name)
        coco_document["images"].append({"id": image_id, "file_name": name})
        detector = nopad.Detector(
            directory / "model", detections_per_image=90, score_threshold=0.05
        )
        (output,) = detector(directory / name)
        boxes = box_convert(output["boxes"].double(), "xyxy", "xywh").tolist()
        detections = zip(boxes, output["labels"].tolist(), output["scores"].tolist(), strict=True)
        for index, (box, label, score) in enumerate(detections):
            coco_results.append(
                {"image_id": image_id, "category_id": label, "bbox": box, "score": score}
            )
            if torch.rand(()) < 1 - index / 70 and min(box[2:]) > 1:
                annotation = {
                    "id": len(coco_results),
                    "image_id": image_id,
                    "iscrowd": 0,
                    "area": box[2] * box[3],
                }
                annotation["category_id"] = label if index % 7 else label % 3 + 1
                annotation["bbox"] = [*box[:2], box[2] * (1 - index % 5 / 11), box[3]]
                coco_document["annotations"].append(annotation)
    flags = ("--model", directory / "model", "--detections-per-image", 90)
    outputs = ("--json", directory / "scores.json", "--report", directory / "report")
    result = run_nopad("evaluate", *data_flags(directory, coco_document), *flags, *outputs)
    assert result.returncode == 0, result.stderr
    return (
        directory,
        coco_document,
        coco_results,
        json.loads((directory / "scores.json").read_text()),
    )


@pytest.mark.parametrize("label", [1, 2, 3])
def test_class_metrics_match_pycocotools(evaluation_run, label):
    directory, _, coco_results, metrics = evaluation_run
    ground_truth = COCO(directory / "labels.json")
    evaluator = COCOeval(
        ground_truth, ground_truth.loadRes([dict(detection) for detection in coco_results]), "bbox"
    )
    evaluator.params.catIds = [label]
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    class_metrics = metrics["classes"][CLASS_NAMES[label]]
    actual = [
        class_metrics[key] for key in ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
    ]
    assert class_metrics["objects"] > 0
    assert [-1 if value is None else value for value in actual] == pytest.approx(
        evaluator.stats[:6], abs=1e-12
    )


def count_matches(score_threshold, coco_document, coco_results, labels=(1, 2, 3)):
    """Return the counts of true positives, detections and objects, by greedy matching."""
    unmatched_annotations = [
        annotation
        for annotation in coco_document["annotations"]
        if annotation["category_id"] in labels
    ]
    kept_detections = [
        detection
        for detection in coco_results
        if detection["score"] > score_threshold and detection["category_id"] in labels
    ]
    objects = len(unmatched_annotations)
    for detection in sorted(kept_detections, key=lambda detection: -detection["score"]):
        candidate_annotations = [
            annotation
            for annotation in unmatched_annotations
            if (annotation["image_id"], annotation["category_id"])
            == (detection["image_id"], detection["category_id"])
        ]
        boxes = box_convert(
            torch.tensor(
                [annotation["bbox"] for annotation in (detection, *candidate_annotations)]
            ).double(),
            "xywh",
            "xyxy",
        )
        if candidate_annotations and (ious := box_iou(boxes[:1], boxes[1:])[0]).max() >= 0.5:
            unmatched_annotations.remove(candidate_annotations[ious.argmax()])
    return objects - len(unmatched_annotations), len(kept_detections), objects


def test_reported_score_threshold_maximizes_f1(evaluation_run):
    _, coco_document, coco_results, metrics = evaluation_run
    true_positives, detection_count, object_count = count_matches(
        metrics["threshold"], coco_document, coco_results
    )
    assert 0 < true_positives < min(detection_count, object_count)
    assert [metrics[key] for key in ("precision", "recall", "F1")] == pytest.approx(
        [
            true_positives / detection_count,
            true_positives / object_count,
            2 * true_positives / (detection_count + object_count),
        ]
    )
    for score_threshold in np.arange(0, 1, 0.02):
        true_positives, detection_count, object_count = count_matches(
            score_threshold, coco_document, coco_results
        )
        assert 2 * true_positives / (detection_count + object_count) <= metrics["F1"]
    for label in (1, 2, 3):
        true_positives, detection_count, object_count = count_matches(
            metrics["threshold"], coco_document, coco_results, [label]
        )
        class_metrics = metrics["classes"][CLASS_NAMES[label]]
        assert (class_metrics["precision"], class_metrics["recall"]) == (
            pytest.approx(true_positives / detection_count) if detection_count else None,
            pytest.approx(true_positives / object_count),
        )


def test_confusion_matrix_counts_wrong_class_once():
    def make_record(label, x):
        return {"category_id": label, "bbox": [x, 0, 10, 10], "score": 0.9}

    matches = MatchResult(
        true_positives=[make_record(1, 0)],
        false_negatives=[make_record(1, 20), make_record(2, 40)],
        false_positives=[make_record(2, 21), make_record(1, 60)],
    )
    assert compute_confusion_matrix({0: matches}) == {
        (1, 1): 1,
        (1, 2): 1,
        (2, None): 1,
        (None, 1): 1,
    }


def test_csv_escapes_formula_class_name(evaluation_run):
    with (evaluation_run[0] / "report/classes.csv").open(newline="") as file:
        assert [class_metrics["class"] for class_metrics in csv.DictReader(file)] == [
            CLASS_NAMES[1],
            "'=1+1",
            CLASS_NAMES[3],
        ]


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data))


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium")
def test_report_renders_markup_in_names_as_text(evaluation_run, tmp_path):
    page_file = shutil.copy(evaluation_run[0] / "report/report.html", tmp_path)
    flags = (
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    )
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        page_file,
    ]
    page = PageParser(
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    )
    for name in CLASS_NAMES[1:]:  # in the class table, and on both axes of the confusion matrix
        assert page.texts.count(("th", name)) == 3
    assert ("figcaption", IMAGE_NAMES[0]) in page.texts
    assert not {"script", "img"} & set(page.tags)
    assert (page.tags.count("image"), page.tags.count("svg")) == (3, 5)
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_evaluate_function_matches_command(evaluation_run):
    directory, *_, metrics = evaluation_run
    detector = nopad.Detector(directory / "model", detections_per_image=90)
    assert (
        nopad.evaluate(detector, images=directory, annotations=directory / "labels.json") == metrics
    )
    with pytest.raises(ValueError, match="tile is given, but a Detector has its own options"):
        nopad.evaluate(detector, data=directory, tile=64)


@pytest.mark.parametrize("name", ["classes.csv", "report.html"])
def test_report_overwrites_only_reports(evaluation_run, tmp_path, name):
    directory = evaluation_run[0]
    evaluate_kwargs = {
        "images": directory,
        "annotations": directory / "labels.json",
        "report": tmp_path,
    }
    with pytest.raises(ValueError, match="both the JSON and a part of the report"):
        nopad.evaluate(directory / "model", **evaluate_kwargs, json=tmp_path / name)
    (tmp_path / name).write_text("person,0")
    with pytest.raises(ValueError, match=f"{name} is not from a report"):
        nopad.evaluate(directory / "model", **evaluate_kwargs)
    shutil.copy(directory / "report" / name, tmp_path)
    assert nopad.evaluate(directory / "model", **evaluate_kwargs)["AP"] > 0
