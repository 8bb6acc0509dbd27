"""Tests of `classes`, `class_names`, `class_agnostic_nms` and `without_detection_limit`."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torchvision.ops import nms

import nopad
from dense_models import make_dense_model
from nopad import _C
from nopad._serialization.files import to_model_file
from query_models import make_smooth_images

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS_WITH_NMS = ["rcnn", "retinanet", "fcos", "ssd", "yolo_detect", "yolo_obb"]
MODELS = [*MODELS_WITH_NMS, "yolo_without_nms", "detr", "rt_detr"]
UNLIMITED = 100_000


def read_model(name):
    if name in ("retinanet", "fcos", "ssd"):
        torch.manual_seed(0)
        return to_model_file(nopad.from_torchvision(make_dense_model(name)))
    if name == "yolo_without_nms":
        return override_head_config(read_model("yolo_detect"), has_nms=False)
    return _C.ModelFile.read(FIXTURES / f"version_3_{name}.safetensors")


def override_head_config(model_file, **settings):
    """Return a copy with `settings` in its head config, where "candidates" is the pre-NMS top-k."""
    config = json.loads(model_file.metadata["config"])
    config["box" if "box" in config else "head"] |= settings
    return _C.ModelFile(model_file.metadata | {"config": json.dumps(config)}, model_file.tensors)


@pytest.fixture(scope="module", params=MODELS)
def model_case(request):
    """Return the model's name, its file with a low score threshold, and an image."""
    model_file = override_head_config(read_model(request.param), score_threshold=0.05)
    return request.param, model_file, make_smooth_images([(60, 90)])[0]


def detect(model_file, image, max_detections, **options):
    model_file = override_head_config(
        model_file,
        detections_per_image=max_detections,
        candidates=options.pop("pre_nms_top_k", UNLIMITED),
    )
    (result,) = nopad.Detector(model_file, **options)(image)
    return {key: result[key] for key in ("boxes", "labels", "scores")}


def select_detections(result, selection):
    return {key: values[selection] for key, values in result.items()}


def test_classes_option_filters_before_top_k(model_case):
    _, model_file, image = model_case
    unfiltered = detect(model_file, image, UNLIMITED)
    for label in unfiltered["labels"].unique().tolist():
        expected = select_detections(unfiltered, (unfiltered["labels"] == label).nonzero()[:2, 0])
        torch.testing.assert_close(
            detect(model_file, image, max_detections=2, classes=[label]), expected
        )
        # With a pre-NMS top-k of 1, the selected class must still yield its top detection.
        top = detect(model_file, image, max_detections=1, classes=[label], pre_nms_top_k=1)
        torch.testing.assert_close(top, select_detections(expected, slice(1)))


def test_class_agnostic_nms_suppresses_across_classes(model_case):
    name, model_file, image = model_case
    if name == "yolo_obb":
        per_class = detect(model_file, image, max_detections=999, class_agnostic_nms=False)
        agnostic = detect(model_file, image, max_detections=999, class_agnostic_nms=True)
        assert set(agnostic["scores"].tolist()) < set(per_class["scores"].tolist())
    elif name in MODELS_WITH_NMS:
        unsuppressed = detect(model_file, image, UNLIMITED, nms_threshold=1)
        actual = detect(model_file, image, UNLIMITED, nms_threshold=0, class_agnostic_nms=True)
        assert len(nms(actual["boxes"], actual["scores"], 1e-4)) == len(actual["boxes"])
        assert actual["scores"][0] == unsuppressed["scores"][0]
        assert len(actual["boxes"]) < len(
            detect(model_file, image, UNLIMITED, nms_threshold=0)["boxes"]
        )
    else:
        box_class_pairs = detect(model_file, image, UNLIMITED)
        is_same_box = (box_class_pairs["boxes"][:, None] == box_class_pairs["boxes"]).all(2)
        is_top_class = ~is_same_box.tril(-1).any(1) | (name == "detr")
        actual = detect(model_file, image, UNLIMITED, class_agnostic_nms=True)
        torch.testing.assert_close(actual, select_detections(box_class_pairs, is_top_class))


@pytest.mark.parametrize(
    ("version", "options", "merges_classes"),
    [("3", {"class_agnostic_nms": True}, True), ("4", {}, True), ("3", {}, False)],
    ids=str,
)
def test_tiles_merge_across_classes_if_requested_or_stored_in_model_format_4(
    version, options, merges_classes
):
    """The reference merges per-tile detections. Setting all labels to 0 merges across classes."""
    model_file = override_head_config(
        read_model("yolo_detect"), is_agnostic=True, score_threshold=0.05
    )
    model_file = _C.ModelFile(model_file.metadata | {"format_version": version}, model_file.tensors)
    (image,), rects = make_smooth_images([(168, 168)]), _C.compute_tile_rects((168, 168), 96, False)
    crops = [
        image[:, rect.y : rect.y + rect.size[0], rect.x : rect.x + rect.size[1]] for rect in rects
    ]
    results = nopad.Detector(model_file)(crops)

    def compute_merged_scores(ignore_labels):
        relabeled = results
        if ignore_labels:
            relabeled = [result | {"labels": 0 * result["labels"]} for result in results]
        merged = _C.merge_tile_detections(rects, list(map(_C.unpack_detections, relabeled)), 96)
        return [detection.score for detection in merged]

    assert len(compute_merged_scores(ignore_labels=True)) < len(
        compute_merged_scores(ignore_labels=False)
    )
    (actual,) = nopad.Detector(model_file, tile=96, **options)(image)
    assert actual["scores"].tolist() == compute_merged_scores(merges_classes)


# An R-CNN also increases its number of proposals, which the next test covers.
@pytest.mark.parametrize("model_case", [name for name in MODELS if name != "rcnn"], indirect=True)
def test_without_detection_limit_keeps_all_scores_above_threshold(model_case):
    _, model_file, image = model_case
    unfiltered = detect(model_file, image, UNLIMITED)
    threshold = unfiltered["scores"][:12].min().item()
    limited = nopad.Detector(
        override_head_config(model_file, detections_per_image=2, candidates=1)
    ).native
    images = nopad.ImageBatch.from_list([image, image.flip(2)])
    assert len(limited(images)[0]["scores"]) <= 2
    actual = limited.without_detection_limit(threshold)(images)[0]
    expected = select_detections(unfiltered, unfiltered["scores"] >= threshold)
    torch.testing.assert_close(actual["scores"], expected["scores"])


def test_without_detection_limit_increases_rcnn_proposal_count():
    model_file = read_model("rcnn")
    images = nopad.ImageBatch.from_list(make_smooth_images([(90, 120)]))

    def make_detector(proposal_count, max_detections):
        config = json.loads(model_file.metadata["config"])
        config["rpn"]["inference"] = {"before_nms": proposal_count, "after_nms": proposal_count}
        config["box"] |= {"detections_per_image": max_detections, "score_threshold": 0.05}
        metadata = model_file.metadata | {"config": json.dumps(config)}
        return nopad.Detector(_C.ModelFile(metadata, model_file.tensors)).native

    (expected,) = make_detector(UNLIMITED, UNLIMITED)(images)
    (actual,) = make_detector(proposal_count=4, max_detections=2).without_detection_limit(0.05)(
        images
    )
    assert len(expected["scores"]) > 20
    torch.testing.assert_close(actual["scores"], expected["scores"])


def test_classes_option_matches_overridden_class_names():
    path, (image,) = FIXTURES / "version_3_rcnn.safetensors", make_smooth_images([(60, 90)])
    expected = nopad.Detector(path, classes=2)(image)
    assert set(expected[0]["labels"].tolist()) == {2}
    detector = nopad.Detector(path, class_names=["cat", "Été"], classes="éTÉ")
    assert detector.class_names == ["background", "cat", "Été"]
    torch.testing.assert_close(pickle.loads(pickle.dumps(detector))(image), expected)
    options = _C.DetectorOptions(torch.device("cpu"))
    options.class_names, options.classes = ["cat", "big dog"], ["Big_Dog"]
    native = _C.Detector.load(path, options)
    torch.testing.assert_close(native(nopad.ImageBatch.from_list([image])), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"classes": ["bird"]}, ValueError, 'no class "bird"'),
        ({"classes": [0]}, ValueError, "must be from 1 to 2, got 0"),
        ({"classes": []}, ValueError, "classes must not be empty"),
        ({"classes": [1.5]}, TypeError, "names or integer labels"),
        ({"class_names": list("abcd")}, ValueError, "3 classes with the background, but 4 names"),
    ],
    ids=str,
)
def test_detector_rejects_invalid_class_option(options, error, message):
    with pytest.raises(error, match=message):
        nopad.Detector(FIXTURES / "version_3_rcnn.safetensors", **options)


def test_best_threshold_is_read_from_metadata_and_validated():
    """`best_threshold` is the score threshold with the best F1, which training stores."""
    model_file = read_model("yolo_detect")
    assert nopad.Detector(model_file).best_threshold is None
    stored = _C.ModelFile(model_file.metadata | {"best_threshold": "0.4"}, model_file.tensors)
    assert nopad.Detector(stored).best_threshold == 0.4
    with pytest.raises(ValueError, match=r"best_threshold: .*from 0 to 1, got 7"):
        nopad.Detector(
            _C.ModelFile(model_file.metadata | {"best_threshold": "7"}, model_file.tensors)
        )
