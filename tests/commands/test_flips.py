"""Tests that images are flipped by default only if their labels stay correct."""

import pytest
import torch

import nopad
from commands import data_flags, write_squares
from models import make_small_rcnn
from nopad._data.laterality import find_lateral_name
from training_runs import BOX, TINY_YOLO, record_run, write_dataset

pytestmark = pytest.mark.cpu_only

# Each string is the comma-separated class names of one dataset.
LEFT_RIGHT_CLASSES = [
    "left_hand",
    "turn-right",
    "LeftEye",
    "keep left",
    "RIGHT",
    "noleftturn",
    "righthand",
    "arrow.right2",
    "UpRight",
    "l_eye,r_eye",
    "EyeL,EyeR",
    "LShoulder,RShoulder",
    "lhand,rhand",
    "door FL,door FR",
    "LH mirror,RH mirror",
    "Pfeil links,Pfeil rechts",
    "main gauche",
    "giro a la derecha",
    "左転",
    "clockwise",
]
NEUTRAL_CLASSES = [
    "traffic light,upright,copyright,CopyRight",
    "bright spot,brightness,fright,Wright,playwright",
    "leftovers,cleft lip,right whale,right angle",
    "lock,rock,lamp,ramp",
    "size S,size M,size L",
    "links,buttons,port",
]


@pytest.mark.parametrize("class_names", LEFT_RIGHT_CLASSES + NEUTRAL_CLASSES)
def test_find_lateral_name_detects_left_and_right(class_names):
    all_names = ["person", *class_names.split(",")]
    expected = all_names[1] if class_names in LEFT_RIGHT_CLASSES else None
    assert find_lateral_name(all_names, all_names) == expected


@pytest.mark.parametrize(
    ("class_names", "flags", "is_flipped"),
    [
        (("turn_left", "turn_right"), (), False),
        (("l_eye", "r_eye"), ("--classes", "l_eye"), False),
        (("car", "turn_right"), ("--classes", "car"), True),
        (("turn_left", "turn_right"), ("--augment", "flip"), True),
        (("upright", "traffic light"), (), True),
    ],
)
def test_left_right_classes_are_flipped_only_on_request(class_names, flags, is_flipped, tmp_path):
    data = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 12, class_names)
    common_flags = ("--weights", TINY_YOLO, "--data", data, "--output", tmp_path / "run")
    run = record_run(*common_flags, "--epochs", 1, *flags, optimize=False)
    box_center_xs = [target["boxes"][0, ::2].mean() for target in run.targets]
    assert (
        any(x > width / 2 for x, (_, width) in zip(box_center_xs, run.sizes, strict=True))
        == is_flipped
    )
    record_run("--output", tmp_path / "run", "--resume", "--epochs", 2, optimize=False)


@pytest.fixture(scope="module")
def keypoint_model_path(tmp_path_factory):
    torchvision_model = make_small_rcnn(
        stages=(1,), heads=["keypoint"], min_size=48, box_detections_per_img=2
    )
    nopad.save(
        nopad.from_torchvision(torchvision_model),
        file := tmp_path_factory.mktemp("model") / "start",
    )
    return file


def get_keypoint_orders(run):
    """Return each distinct left-to-right order of keypoint indices in the training images."""
    keypoints = torch.cat([target["keypoints"] for target in run.targets])
    return set(map(tuple, keypoints[..., 0].argsort(1).tolist()))


# Results of get_keypoint_orders: with no flips, with flips that swap keypoints 1 and 2, and with
# flips that swap no keypoints.
UNFLIPPED, SWAPPED, REVERSED = {(0, 1, 2)}, {(0, 1, 2), (1, 2, 0)}, {(0, 1, 2), (2, 1, 0)}
HAND_KEYPOINT_NAMES = {0: ["head", "left_hand", "right_hand"]}


@pytest.mark.parametrize(
    ("yaml_fields", "flags", "expected"),
    [
        ({"flip_idx": [0, 1, 2]}, (), UNFLIPPED),
        ({"flip_idx": [0, 1, 2], "kpt_names": HAND_KEYPOINT_NAMES}, (), UNFLIPPED),
        ({"flip_idx": [1, 0, 2], "kpt_names": HAND_KEYPOINT_NAMES}, (), UNFLIPPED),
        ({"flip_idx": [1, 2, 0]}, (), UNFLIPPED),
        ({"kpt_names": {0: ["tail", "l_paw", "r_ear"]}}, (), UNFLIPPED),
        ({"flip_idx": [0, 2, 1], "kpt_names": {0: ["left_fin", "a", "b"]}}, (), UNFLIPPED),
        ({"flip_idx": [0, 2, 1]}, (), SWAPPED),
        ({"kpt_names": {0: ["nose", "left_eye_right", "right_eye_left"]}}, (), SWAPPED),
        ({"kpt_names": {0: ["head", "LHand", "RHand"]}}, (), SWAPPED),
        ({"flip_idx": [0, 1, 2], "kpt_names": HAND_KEYPOINT_NAMES}, ("--augment", "flip"), SWAPPED),
        ({}, ("--augment", "flip"), REVERSED),
    ],
)
def test_keypoints_are_flipped_by_default_only_if_left_and_right_pair_up(
    yaml_fields, flags, expected, keypoint_model_path, tmp_path
):
    labels = ["0 0.5 0.5 0.6 0.6 0.4 0.5 2 0.5 0.5 2 0.6 0.5 2"] * 12
    data = write_dataset(tmp_path / "data", labels, kpt_shape=[3, 3], **yaml_fields)
    common_flags = ("--weights", keypoint_model_path, "--data", data, "--output", tmp_path / "run")
    run = record_run(*common_flags, "--epochs", 1, *flags, optimize=False)
    assert get_keypoint_orders(run) == expected


def test_flip_is_disabled_when_datasets_pair_keypoints_differently(keypoint_model_path, tmp_path):
    flags = []
    for name, keypoints in (("a", ["left", "right"]), ("b", ["tip", "base"])):
        (tmp_path / name).mkdir()
        document = write_squares(tmp_path / name, 2)
        document["categories"][0]["keypoints"] = keypoints
        flags += data_flags(tmp_path / name, document)
    common_flags = ("--weights", keypoint_model_path, "--output", tmp_path / "run", "--epochs", 1)
    assert "Augmentation: crop, colour" in record_run(*flags, *common_flags, optimize=False).stdout
