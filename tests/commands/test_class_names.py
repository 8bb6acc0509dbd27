"""Different spellings of a class name match, and different classes stay distinct."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

import nopad
from commands import data_flags, run_nopad, write_squares
from label_files import format_voc
from models import make_small_rcnn

MODEL_TO_DATASET_NAME = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
    "traffic light": "Traffic_Light",
    "caf\xe9": "CAFE\u0301 ",
    "garden hose": "\ufeffgarden\xa0hose",
    "K": "K",
    "k": "k",
    "Delta": "Delta",
    "delta": "delta",
    "1_2": "1_2",
}


def make_retinanet(class_count):
    backbone = torch.nn.Conv2d(3, 8, kernel_size=16, stride=32)
    backbone.out_channels = 8
    anchors = AnchorGenerator([tuple(range(20, 20 + 2 * class_count, 2))], [(1.0,)])
    model = RetinaNet(
        backbone, class_count, min_size=64, max_size=64, anchor_generator=anchors, nms_thresh=0.1
    )
    # Each anchor size predicts a different class.
    model.head.classification_head.cls_logits.bias.data += 5 * torch.eye(class_count).flatten()
    return nopad.from_torchvision(model.eval())


def make_coco_from_detections(directory, model, categories):
    """Return the model's detections as COCO JSON. `categories` has an (id, name) per class."""
    Image.fromarray(torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy()).save(
        directory / "a.png"
    )
    (result,) = nopad.Detector(model)(directory / "a.png")
    assert set(result["labels"].tolist()) == set(range(len(categories)))
    pairs = zip(result["boxes"].tolist(), result["labels"].tolist(), strict=True)
    return {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": id, "name": name} for id, name in dict.fromkeys(categories)],
        "annotations": [
            {"image_id": 1, "category_id": categories[label][0], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for (x1, y1, x2, y2), label in pairs
        ],
    }


def assert_all_classes_match(directory, detect, model, document):
    _, images, _, annotations_path = data_flags(directory, document)
    metrics = nopad.evaluate(model, images=images, annotations=annotations_path)
    assert (metrics["AP"], metrics["precision"]) == pytest.approx((1, 1))
    assert sum(class_metrics["objects"] for class_metrics in metrics["classes"].values()) == len(
        document["annotations"]
    )
    flags = ("--model", model, "--format", "coco", "--annotations", annotations_path)
    category_ids = [entry["category_id"] for entry in detect(*flags, directory / "a.png").entries]
    assert category_ids == [annotation["category_id"] for annotation in document["annotations"]]
    return metrics


def test_evaluate_and_coco_results_match_any_spelling(tmp_path, detect):
    nopad.save(
        make_retinanet(len(MODEL_TO_DATASET_NAME)),
        model := tmp_path / "model",
        list(MODEL_TO_DATASET_NAME),
    )
    document = make_coco_from_detections(
        tmp_path, model, list(enumerate(MODEL_TO_DATASET_NAME.values(), 50))
    )
    document["categories"].append({"id": 99, "name": "12"})
    metrics = assert_all_classes_match(tmp_path, detect, model, document)
    assert list(metrics["classes"]) == list(MODEL_TO_DATASET_NAME.values())


@pytest.mark.parametrize(
    ("names", "categories"),
    [
        (["tree"], [(1, "tree")]),
        (["0", "tree"], [(1, "0"), (0, "tree")]),
        (["0", "1"], [(2, "0"), (1, "1")]),
        (None, [(0, "tree"), (1, "bush")]),
        (["LABEL_0", "LABEL_1"], [(0, "tree"), (1, "bush")]),
        (["tree", "crane", "crane"], [(1, "tree"), (2, "crane"), (2, "crane")]),
    ],
    ids=str,
)
def test_classes_match_with_class_id_0_and_numeric_or_duplicate_names(tmp_path, names, categories):
    nopad.save(make_retinanet(len(categories)), model := tmp_path / "model", names)

    def detect(*flags):
        result = run_nopad("detect", "--json", tmp_path / "results.json", *flags)
        result.entries = json.loads((tmp_path / "results.json").read_text())
        return result

    assert_all_classes_match(
        tmp_path, detect, model, make_coco_from_detections(tmp_path, model, categories)
    )


def test_dataset_class_named_background_does_not_match_model_background(tmp_path):
    nopad.save(make_retinanet(2), model := tmp_path / "model", ["__background__", "square"])
    document = write_squares(tmp_path, 1)
    document["categories"].append({"id": 1, "name": "background"})
    annotations_path = data_flags(tmp_path, document)[-1]
    assert list(
        nopad.evaluate(model, images=tmp_path, annotations=annotations_path)["classes"]
    ) == ["square"]


@pytest.mark.parametrize(
    ("model_names", "dataset_names", "expected_source_classes"),
    [
        (["background", "tv", "sofa", "Square"], ["square", "couch", "background"], [3, 2, None]),
        (None, ["0", "1", "2"], [1, 2, 3]),
    ],
)
def test_fine_tuning_keeps_class_weights_under_any_spelling(
    tmp_path, model_names, dataset_names, expected_source_classes
):
    nopad.save(
        nopad.from_torchvision(make_small_rcnn(stages=(1,))),
        tmp_path / "initial_model",
        model_names,
    )
    document = write_squares(tmp_path, 1)
    document["categories"] = [{"id": id, "name": name} for id, name in enumerate(dataset_names, 7)]
    data_flags(tmp_path, document)
    options = {"epochs": 1, "lr": 1e-9, "min_size": 40, "output": tmp_path / "run"}
    trained_path = nopad.train(data=tmp_path, weights=tmp_path / "initial_model", **options)
    key = "roi_heads.box_predictor.cls_score.weight"
    trained_weight = load_file(trained_path)[key]
    initial_weight = load_file(tmp_path / "initial_model")[key]
    # Find the initial class whose weight row each new class inherits. Row 0 is the background.
    matches = [
        [torch.allclose(row, old_row, atol=1e-6) for old_row in initial_weight]
        for row in trained_weight[1:]
    ]
    assert [row.index(True) if any(row) else None for row in matches] == expected_source_classes


def test_merged_datasets_and_classes_flag_match_any_spelling(tmp_path):
    for name in ("coco", "voc"):
        (tmp_path / name).mkdir()
        document = write_squares(tmp_path / name, 2)
    document["categories"] = [{"id": 7, "name": "red square"}, {"id": 8, "name": "red  square "}]
    document["annotations"][1]["category_id"] = 8
    for index, name in enumerate(("Red_Square", "red-square")):
        text = format_voc(document["images"][index], document["annotations"][index])
        (tmp_path / f"voc/{index}.xml").write_text(text.replace("café", name))
    nopad.save(nopad.from_torchvision(make_small_rcnn(stages=(1,))), tmp_path / "initial_model")
    result = run_nopad(
        "train",
        *data_flags(tmp_path / "coco", document),
        *("--images", tmp_path / "voc", "--annotations", tmp_path / "voc"),
        *("--weights", tmp_path / "initial_model", "--output", tmp_path / "run"),
        *("--classes", "Red Square", "--epochs", 1, "--min-size", 40),
    )
    assert "4 boxes of 1 classes:\n        4  red square\n" in result.stdout, result.stderr
