"""The flags of the detect commands that select inputs, classes and detections."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from color_detector import (
    assert_rejected,
    assert_succeeds,
    for_both_commands,
    read_class_ids,
    read_tree,
    run_python,
    working_directory,  # noqa: F401
    write_file,
    write_image,
)


@for_both_commands
@pytest.mark.parametrize(
    "arguments",
    [
        "--labels labels --classes blue red photos",
        "--classes blue red photos --labels labels",
        "--labels labels --classes blue --classes red photos/a.png photos/b.png",
        "--labels labels --classes blue red -- photos",
    ],
)
def test_image_paths_may_follow_values_of_classes_flag(run, arguments):
    write_image("photos/a.png", ["red", "green", "blue"])
    write_image("photos/b.png", [])
    write_image("red/c.png", [])  # a directory that has the name of a class
    assert_succeeds(run, *arguments.split())
    assert read_tree("labels", "*.txt").keys() == {"classes.txt", "a.txt", "b.txt"}
    assert read_class_ids("labels/a.txt") == [1, 0]


def test_detect_without_images_reports_error():
    assert_rejected(run_python, '"photoz"', "--classes", "red", "photoz")
    assert_rejected(run_python, "no images", "--labels", "labels")


@for_both_commands
def test_classes_flag_filters_before_detection_limit(run):
    write_image("a.png", ["red"] * 395 + ["blue"] * 5, values=[255] * 395 + [200] * 5)
    assert_succeeds(run, "--json", "results.json", "--classes", "blue", "a.png")
    (entry,) = json.loads(Path("results.json").read_text())
    assert [detection["name"] for detection in entry["detections"]] == ["blue"] * 5


@for_both_commands
def test_labels_and_crops_include_all_400_detections_by_default(run):
    write_image("a.png", ["red"] * 400)
    assert_succeeds(run, "--labels", "labels", "--crops", "crops", "a.png")
    assert len(read_class_ids("labels/a.txt")) == len(read_tree("crops")) == 400


def test_explicit_detection_limit_applies_and_warns():
    write_image("a.png", ["red"] * 20)
    result = assert_succeeds(run_python, "--labels", "out", "--detections-per-image", 7, "a.png")
    assert len(read_class_ids("out/a.txt")) == 7
    assert "--detections-per-image" in result.stderr


@pytest.mark.parametrize(
    ("best_threshold", "flags", "expected_count"),
    [(None, (), 2), (0.8, (), 1), (0.05, (), 4), (0.8, ("--threshold", 0.3), 3)],
)
def test_threshold_flag_defaults_to_threshold_stored_in_model(
    best_threshold, flags, expected_count
):
    # best_threshold is the score threshold that training selects and stores in the model file.
    # The scores are 0.92, 0.65, 0.35, 0.08 and 0.02.
    write_image("a.png", ["red"] * 5, values=[200, 170, 150, 120, 100])
    if best_threshold:
        with safe_open("model", "pt") as file:
            metadata = file.metadata() | {"best_threshold": json.dumps(best_threshold)}
        save_file(
            {name: tensor.clone() for name, tensor in load_file("model").items()}, "model", metadata
        )
    result = assert_succeeds(run_python, "--labels", "labels", "--crops", "crops", *flags, "a.png")
    assert len(read_class_ids("labels/a.txt")) == len(read_tree("crops")) == expected_count
    assert result.stdout.count("red 0.") == expected_count


@for_both_commands
@pytest.mark.parametrize("flag_values", [("rose", "leaf", "sky"), ("names.txt",), ("names.yaml",)])
def test_class_names_flag_accepts_names_or_file(run, flag_values):
    write_file("names.txt", "\ufeffrose\r\nleaf\r\nsky\r\n")
    write_file("names.yaml", "names: {0: rose, 1: leaf, 2: sky}")
    write_image("a.png", ["blue", "green"])
    assert_succeeds(
        run, "--labels", "out", "--classes", "sky", "--class-names", *flag_values, "a.png"
    )
    assert Path("out/classes.txt").read_text() == "sky\n"
    assert read_class_ids("out/a.txt") == [0]


def test_json_output_must_not_overwrite_class_names_file():
    write_file("names.txt", "rose\nleaf\nsky\n")
    write_image("a.png", [])
    arguments = ("a.png", "--json", "names.txt", "--class-names", "names.txt")
    assert_rejected(run_python, "would replace the input", *arguments)


@for_both_commands
def test_normalization_flags_override_model_settings(run):
    write_image("a.png", ["red", "green", "red"], values=[255, 240, 230])
    arguments = ("--labels", "out", "--channel-order", "rgb", "--std", "1/255", "--mean", 0.3, 0, 0)
    assert_succeeds(run, *arguments, "a.png")
    # The BGR network now sees red as blue. The darker red cell scores < 0.5: 230 - 0.3 * 255 < 160.
    assert read_class_ids("out/a.txt") == [2, 1]


@for_both_commands
def test_class_agnostic_nms_suppresses_boxes_of_other_classes(run):
    write_image("a.png", ["red", "green"], values=[255, 200])
    with safe_open("model", "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    (box_bias,) = (tensor for tensor in tensors.values() if tensor.shape == (4,))
    box_bias[2:] = 1.5  # log(box size in cells), so that adjacent boxes overlap
    save_file(tensors, "large_boxes", metadata)
    for flags, expected in (((), [0, 1]), (("--class-agnostic-nms",), [0])):
        directory = f"labels{len(flags)}"
        result = run(
            "--model", "large_boxes", "--labels", directory, *flags, "--nms-threshold", 0.3, "a.png"
        )
        assert result.returncode == 0, result.stderr
        assert read_class_ids(f"{directory}/a.txt") == expected


def test_empty_directory_error_suggests_recursive_only_if_subdirectory_has_images():
    Path("photos/empty").mkdir(parents=True)
    assert_rejected(run_python, "contains no images\n", "photos")
    write_image("photos/day/a.png", [])
    assert_rejected(run_python, "--recursive", "photos")
