"""Converting detections to YOLO labels, to crops and to the supervision library's type."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_area

import nopad
from commands import SAMPLES, run_nopad
from nopad._data.labels import read_labels

FIXTURES = Path(__file__).parents[1] / "fixtures"
YOLO_MODEL = FIXTURES / "version_3_yolo_detect.safetensors"
IMAGE_NAMES = ["a.png", "sub/a.jpg", "sub/deep/b.c.png"]


@pytest.fixture
def photo_directory(tmp_path):
    for name, photo_name in zip(
        [*IMAGE_NAMES, ".hidden/c.png"], ("coffee", "chelsea", "astronaut", "coffee"), strict=True
    ):
        file = tmp_path / "photos" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.open(SAMPLES / f"{photo_name}.png").reduce(3).save(file)
    (tmp_path / "photos/sub/loop").symlink_to(tmp_path / "photos")
    return tmp_path / "photos"


def save_two_class_model(file, names):
    """Save the YOLO fixture with its class weights swapped, so that it detects both classes."""
    model = nopad.load(YOLO_MODEL)
    model.class_layers[0].weight.data = model.class_layers[0].weight.data.flip(0)
    nopad.save(model, file, names)
    return file


def get_named_boxes(entry, min_score=0.0):
    """Return the class name and the box of each detection that has a positive area."""
    return [
        (detection["name"], detection["box"])
        for detection in entry["detections"]
        if detection["score"] >= min_score and box_area(torch.tensor([detection["box"]])) > 0
    ]


def test_find_images_lists_each_visible_image_once(photo_directory, tmp_path):
    (photo_directory / "._a.png").touch()
    assert nopad.find_images(photo_directory) == [photo_directory / "a.png"]
    assert nopad.find_images(str(photo_directory), recursive=True) == [
        photo_directory / name for name in IMAGE_NAMES
    ]
    with pytest.raises(NotADirectoryError, match="missing: no such directory"):
        nopad.find_images(tmp_path / "missing")
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty: the directory contains no images"):
        nopad.find_images(tmp_path / "empty")


def test_find_images_skips_link_to_directory_above_root(photo_directory, tmp_path):
    shutil.copy(photo_directory / "a.png", tmp_path / "outside.png")
    (photo_directory / "parent").symlink_to("..")
    assert nopad.find_images(photo_directory, recursive=True) == [
        photo_directory / name for name in IMAGE_NAMES
    ]


def test_written_labels_match_detections_and_are_accepted_by_train(
    detect, photo_directory, tmp_path
):
    flags = ("--recursive", "--labels", tmp_path / "labels", "--threshold", 0.3)
    result = detect(photo_directory, "--model", YOLO_MODEL, *flags)
    assert [entry["file"] for entry in result.entries] == [
        str(photo_directory / name) for name in IMAGE_NAMES
    ]
    labels = read_labels(tmp_path / "labels", photo_directory)
    assert sum(len(image.annotations) for image in labels.images) > 10
    for image, entry in zip(labels.images, result.entries, strict=True):
        names, boxes = zip(*get_named_boxes(entry), strict=True)
        assert (
            tuple(labels.categories[annotation.category] for annotation in image.annotations)
            == names
        )
        np.testing.assert_allclose(
            [annotation.box for annotation in image.annotations], boxes, atol=0.02
        )
    dataset_flags = ("--images", photo_directory, "--annotations", tmp_path / "labels")
    train_result = run_nopad(
        "train",
        *dataset_flags,
        "--weights",
        YOLO_MODEL,
        "--epochs",
        1,
        "--output",
        tmp_path / "run",
    )
    assert "these keep their weights: 'square', 'disc'" in train_result.stdout
    assert train_result.returncode == 0, train_result.stderr


def test_labels_flag_omits_background_class_and_writes_empty_files(detect, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "empty.png")
    result = detect(SAMPLES / "astronaut.png", tmp_path / "empty.png", "--labels", tmp_path)
    assert (tmp_path / "classes.txt").read_text() == "person\n"
    assert (tmp_path / "empty.txt").read_text() == ""
    lines = (tmp_path / "astronaut.txt").read_text().splitlines()
    assert lines
    assert [line[0] for line in lines] == ["0"] * len(
        get_named_boxes(result.entries[0], min_score=0.5)
    )


def test_labels_flag_keeps_existing_files_and_rejects_name_collisions(
    detect, photo_directory, tmp_path
):
    flags = ("--model", YOLO_MODEL, "--labels", tmp_path / "labels")
    assert detect(photo_directory, *flags).returncode == 0
    (tmp_path / "labels/a.txt").write_text("corrected")
    assert "its existing label file is kept" in detect(photo_directory, *flags).stdout
    assert (tmp_path / "labels/a.txt").read_text() == "corrected"
    assert detect(photo_directory / "sub/deep", *flags, "--classes", "disc").returncode == 0
    assert (tmp_path / "labels/classes.txt").read_text() == "square\ndisc\n"
    assert (
        "would be written for both"
        in detect(photo_directory / "a.png", SAMPLES / "a.jpg", *flags).stderr
    )
    assert "do not support video" in detect(tmp_path / "clip.mp4", *flags).stderr


def test_classes_flag_filters_json_and_labels(detect, photo_directory, tmp_path):
    model = save_two_class_model(tmp_path / "model", ["square", "disc"])
    (unfiltered,) = detect(photo_directory, "--model", model).entries
    (filtered,) = detect(
        photo_directory,
        "--model",
        model,
        "--labels",
        tmp_path,
        "--threshold",
        0.25,
        "--classes",
        "Disc",
    ).entries
    expected = [detection for detection in unfiltered["detections"] if detection["name"] == "disc"]
    assert 0 < len(expected) < len(unfiltered["detections"])
    assert filtered["detections"] == expected
    assert (tmp_path / "classes.txt").read_text() == "disc\n"
    assert {line[0] for line in (tmp_path / "a.txt").read_text().splitlines()} == {"0"}
    assert (
        'no class "cat"; its classes are square, disc'
        in detect(photo_directory, "--model", YOLO_MODEL, "--classes", "cat").stderr
    )


@pytest.mark.parametrize("options", [{"min_size": 128}, {"max_size": 160}, {"nms_threshold": 0.1}])
def test_detector_flags_match_detector_options(detect, photo_directory, options):
    ((name, value),) = options.items()
    flags = ("--" + name.replace("_", "-"), value)
    (entry,) = detect(photo_directory, "--model", YOLO_MODEL, *flags).entries
    expected = nopad.Detector(YOLO_MODEL, **options)(photo_directory / "a.png")[0]["scores"]
    assert len(expected) != len(nopad.Detector(YOLO_MODEL)(photo_directory / "a.png")[0]["scores"])
    np.testing.assert_allclose(
        [detection["score"] for detection in entry["detections"]], expected, atol=1e-4
    )


def test_crops_match_boxes_and_sanitize_class_names(detect, photo_directory, tmp_path):
    model = save_two_class_model(tmp_path / "model", ["../up", "a\nb"])
    shutil.rmtree(photo_directory / "sub")
    flags = (photo_directory, "--model", model, "--recursive", "--threshold", 0.25)
    for _ in range(2):  # the second run must not read the crops of the first as inputs
        (entry,) = detect(*flags, "--crops", photo_directory / "crops", "--draw", tmp_path).entries
    assert {path.name for path in (photo_directory / "crops").iterdir()} == {"_.._up", "a_b"}
    pixels = np.array(Image.open(photo_directory / "a.png"), float)
    for crop_number, detection in enumerate(entry["detections"][:5], 1):
        x1, y1, x2, y2 = detection["box"]
        (file,) = photo_directory.glob(f"crops/*/a.crop{crop_number}.jpg")
        expected = pixels[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
        assert abs(np.array(Image.open(file)) - expected).mean() < 8
    assert "classes.txt cannot store it" in detect(*flags, "--labels", tmp_path).stderr


@pytest.fixture
def supervision():
    return pytest.importorskip("supervision")


@pytest.mark.parametrize("compact_masks", [False, True])
@pytest.mark.cpu_only
def test_to_supervision_converts_boxes_and_masks(supervision, photo_directory, compact_masks):
    detector = nopad.Detector(
        FIXTURES / "version_3_yolo_segment.safetensors", compact_masks=compact_masks
    )
    (result,), pixels = (
        detector(photo_directory / "a.png"),
        np.array(Image.open(photo_directory / "a.png")),
    )
    supervision_detections = nopad.to_supervision(result, detector.class_names, pixels.shape[:2])
    masks = (
        nopad.ops.paste_masks(result["box_masks"], result["boxes"], pixels.shape[:2])
        if compact_masks
        else result["masks"]
    )
    assert np.array_equal(supervision_detections.xyxy, result["boxes"])
    assert np.array_equal(supervision_detections.confidence, result["scores"])
    assert list(supervision_detections["class_name"]) == [
        detector.class_names[label] for label in result["labels"]
    ]
    annotated = supervision.MaskAnnotator(supervision.Color.WHITE, opacity=1).annotate(
        0 * pixels, supervision_detections
    )
    assert masks.gt(0.5).any()
    assert np.array_equal(annotated[..., 0] > 0, masks.gt(0.5).any(0)[0])
    empty_result = detector(photo_directory / "a.png", score_threshold=1)[0]
    assert len(nopad.to_supervision(empty_result, detector.class_names, pixels.shape[:2])) == 0
    if compact_masks:
        with pytest.raises(ValueError, match="size"):
            nopad.to_supervision(result)


@pytest.mark.cpu_only
def test_to_supervision_converts_oriented_boxes(supervision):
    rotated_boxes = torch.tensor([[50, 40, 50, 10, math.atan2(3, 4)]])  # cx, cy, w, h, radians
    result = {"boxes": torch.tensor([[27.0, 21, 73, 59]]), "rotated_boxes": rotated_boxes}
    supervision_detections = nopad.to_supervision(
        result | {"labels": torch.tensor([0]), "scores": torch.ones(1)}
    )
    np.testing.assert_allclose(
        supervision_detections["xyxyxyxy"], [[(33, 21), (73, 51), (67, 59), (27, 29)]], atol=1e-4
    )
    annotated = supervision.OrientedBoxAnnotator().annotate(
        np.zeros((80, 99, 3), np.uint8), supervision_detections
    )
    assert annotated[36, 53].any()
    assert not annotated[21, 73].any()
