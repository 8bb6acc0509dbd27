"""Tests that --data finds the splits in the export layout of each tool."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import run_nopad, write_squares
from label_files import EXPECTED, format_voc, format_yolo
from nopad._data.discovery import find_splits
from nopad._data.labels import LabeledDataset, LabeledImage, ReadOptions
from nopad._data.splits import hold_out, join_datasets, read_sources

YAML_CLASS_NAMES = "names: [other, café]\n"
TWO_SPLITS, ONE_SPLIT = {"train": [0, 1, 2], "val": [3]}, {"train": [0, 1, 2, 3]}

# Each layout is (image indices per split, image directory, label file, image list, other files).
# The image list is None or (path, line format). {split} is "train" or "val"; {roboflow_split} has
# "valid" instead, and {cvat_split} is "Train" or "Validation". {index} is the image index.
LAYOUTS = {
    "Roboflow YOLO": (
        TWO_SPLITS,
        "{roboflow_split}/images",
        "{roboflow_split}/labels/{index}.txt",
        None,
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
            + YAML_CLASS_NAMES,
            "README.roboflow.txt": "Exported",
        },
    ),
    "Roboflow COCO": (
        TWO_SPLITS,
        "{roboflow_split}",
        "{roboflow_split}/_annotations.coco.json",
        None,
        {},
    ),
    "Roboflow VOC": (TWO_SPLITS, "{roboflow_split}", "{roboflow_split}/{index}.xml", None, {}),
    "Roboflow Darknet": (
        TWO_SPLITS,
        "{roboflow_split}",
        "{roboflow_split}/{index}.txt",
        None,
        {f"{split}/_darknet.labels": "other\ncafé" for split in ("train", "valid")},
    ),
    "Ultralytics": (
        TWO_SPLITS,
        "images/{split}2017",
        "labels/{split}2017/{index}.txt",
        None,
        {
            "my set.yml": "path: ../datasets/elsewhere\ntrain: [images/train2017]\n"
            "val: images/val2017\ntest:\nnames:\n  0: other\n  1: café\ndownload: exit()"
        },
    ),
    "YOLO, with paths of another machine": (
        TWO_SPLITS,
        "{split}/images",
        "{split}/labels/{index}.txt",
        None,
        {
            "data.yaml": "\ufefftrain: C:\\sets\\mine\\train\\images\r\n"
            "val: /content/mine/val/images\r\n" + YAML_CLASS_NAMES
        },
    ),
    "YOLO without YAML": (
        TWO_SPLITS,
        "images/{split}",
        "labels/{split}/{index}.txt",
        None,
        {"classes.txt": "other\ncafé"},
    ),
    "CVAT COCO": (ONE_SPLIT, "images/default", "annotations/instances_default.json", None, {}),
    "CVAT COCO with subsets": (
        TWO_SPLITS,
        "images/{cvat_split}",
        "annotations/instances_{cvat_split}.json",
        None,
        {},
    ),
    "CVAT VOC": (
        ONE_SPLIT,
        "JPEGImages",
        "Annotations/{index}.xml",
        ("ImageSets/Main/default.txt", "{index}"),
        {"labelmap.txt": "café:::"},
    ),
    "CVAT YOLO": (
        ONE_SPLIT,
        "obj_train_data",
        "obj_train_data/{index}.txt",
        ("train.txt", "data/obj_train_data/{index}.png"),
        {"obj.names": "other\ncafé", "obj.data": "classes = 2"},
    ),
    "CVAT Ultralytics": (
        TWO_SPLITS,
        "images/{split}",
        "labels/{split}/{index}.txt",
        ("{split}.txt", "data/images/{split}/{index}.png"),
        {"data.yaml": "path: .\ntrain: train.txt\nval: val.txt\n" + YAML_CLASS_NAMES},
    ),
    "Label Studio COCO": (ONE_SPLIT, "images", "result.json", None, {}),
    "Label Studio YOLO": (
        ONE_SPLIT,
        "images",
        "labels/{index}.txt",
        None,
        {"classes.txt": "other\ncafé"},
    ),
    "Label Studio VOC": (ONE_SPLIT, "images", "Annotations/{index}.xml", None, {}),
    "COCO": (
        TWO_SPLITS,
        "{split}2017",
        "annotations/instances_{split}2017.json",
        None,
        {"annotations/captions_val2017.json": '{"annotations": [{"image_id": 1}]}'},
    ),
    "JSON next to images": (TWO_SPLITS, "images", "{split}.json", None, {"notes.json": "{}"}),
    "VOC": (
        TWO_SPLITS,
        "VOCdevkit/VOC2012/JPEGImages",
        "VOCdevkit/VOC2012/Annotations/{index}.xml",
        ("VOCdevkit/VOC2012/ImageSets/Main/{split}.txt", "{index}"),
        {
            f"VOCdevkit/VOC2012/ImageSets/Main/{name}.txt": "0\n1\n2\n3"
            for name in ("trainval", "cat_train")
        },
    ),
}


def write_export(directory, layout):
    splits, image_pattern, label_pattern, image_list, other_files = LAYOUTS[layout]
    root, document = directory / "export", write_squares(directory)
    document["categories"][0]["name"] = "café"

    def write(name, text):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")

    for split, image_indices in splits.items():
        placeholders = {"split": split, "roboflow_split": split.replace("val", "valid")}
        placeholders["cvat_split"] = split.replace("val", "validation").title()
        (image_directory := root / image_pattern.format(**placeholders)).mkdir(
            parents=True, exist_ok=True
        )
        for index in image_indices:
            shutil.move(directory / f"{index}.png", image_directory)
            if "{index}" in label_pattern:
                format_labels = format_voc if label_pattern.endswith(".xml") else format_yolo
                text = format_labels(document["images"][index], document["annotations"][index])
                write(label_pattern.format_map(placeholders | {"index": index}), text)
        if label_pattern.endswith(".json"):
            subset = {
                key: [document[key][index] for index in image_indices]
                for key in ("images", "annotations")
            }
            write(label_pattern.format(**placeholders), json.dumps(document | subset))
        if image_list:
            lines = [
                image_list[1].format_map(placeholders | {"index": index}) + "\n"
                for index in image_indices
            ]
            write(image_list[0].format(**placeholders), "".join(lines))
    for name, text in other_files.items():
        write(name, text)
    return root


def read_split_targets(data):
    splits = {}
    for split, sources in find_splits(data).items():
        labels = join_datasets(read_sources(sources, ReadOptions()))
        splits[split] = {
            int(image.file.stem): [
                (labels.categories[annotation.category], list(annotation.box))
                for annotation in image.annotations
            ]
            for image in labels.images
        }
    return splits


@pytest.mark.parametrize("layout", LAYOUTS)
def test_find_splits_reads_each_export_layout(tmp_path, monkeypatch, layout):
    root, splits = write_export(tmp_path, layout), LAYOUTS[layout][0]
    expected = {
        split: {index: EXPECTED[index] for index in image_indices}
        for split, image_indices in splits.items()
    }
    assert read_split_targets(root) == expected
    monkeypatch.chdir(root)
    assert read_split_targets(next(Path().glob("*.y*ml"), Path())) == expected


MINIMAL_COCO_JSON = '{"images": [{"file_name": "a.jpg"}]}'


def make_image_and_label_paths(directory, label_directory=None, stem="a"):
    return [f"{directory}/{stem}.jpg", f"{label_directory or directory}/{stem}.txt"]


@pytest.mark.parametrize(
    ("files", "expected", "expected_unused"),
    [
        (
            ["train_data_train.json", "train_data_val.json"],
            ["train_data_train.json", "train_data_val.json"],
            [],
        ),
        (
            ["train.json", "train_old.json", "train_val.json"],
            ["train.json"],
            ["train_old.json", "train_val.json"],
        ),
        (
            ["instances_train.json", "val.json", "more.json"],
            ["instances_train.json", "val.json"],
            ["more.json"],
        ),
        (["train/ann.json", "val.json"], ["train/ann.json", "val.json"], []),
        (["trainval.json", "val.json"], ["val.json"], ["trainval.json"]),
        (["annotations/a.xml", "train.txt", "val.txt"], ["train.txt", "val.txt"], []),
        (
            [
                "Annotations/a.xml",
                *(f"ImageSets/Main/{split}.txt" for split in ("train", "eval", "cat_train")),
            ],
            ["ImageSets/Main/train.txt"],
            ["ImageSets/Main/eval.txt"],
        ),
        (
            [
                *make_image_and_label_paths("train"),
                *make_image_and_label_paths("valid"),
                *make_image_and_label_paths("train_night"),
            ],
            ["train", "valid"],
            ["train_night"],
        ),
        (
            [
                *make_image_and_label_paths("images/train", "labels/train"),
                *make_image_and_label_paths("images/x", "labels/x"),
            ],
            ["labels/train"],
            ["labels/x"],
        ),
        (
            [*make_image_and_label_paths("images", "labels"), *make_image_and_label_paths("test")],
            ["labels", "test"],
            [],
        ),
        ([*make_image_and_label_paths("train"), "valid/images/a.jpg"], ["train"], ["valid"]),
        (
            [
                *make_image_and_label_paths(".", stem="train_000"),
                *make_image_and_label_paths(".", stem="test1"),
            ],
            ["."],
            [],
        ),
        (
            [*make_image_and_label_paths("unpacked"), "run/checkpoint.pt", "new/.lock"],
            ["unpacked"],
            [],
        ),
    ],
)
def test_find_splits_selects_labels_and_warns_of_unused(
    tmp_path, monkeypatch, capsys, files, expected, expected_unused
):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(MINIMAL_COCO_JSON)
    assert [str(source.annotations) for (source,) in find_splits(Path()).values()] == expected
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == expected_unused


def test_find_splits_accepts_edited_yaml_with_missing_paths(tmp_path, capsys):
    for name in (
        *make_image_and_label_paths("train/Images", "train/Labels"),
        "valid/images/.keep",
        "night.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "data.yaml").write_text(
        "train: /content/set/train\nval: valid/images\ntest: null\nnight: night.txt\nnc: 2\n"
        + YAML_CLASS_NAMES
    )
    splits = find_splits(tmp_path)
    assert {name: source.annotations for name, (source,) in splits.items()} == {
        "train": tmp_path / "train/Labels"
    }
    missing_line, unused_line = capsys.readouterr().err.splitlines()
    assert "valid/images is not used" in missing_line
    assert "night.txt is not used" in unused_line


def test_find_splits_ignores_images_drawn_by_nopad(tmp_path):
    directory = write_export(tmp_path, "Roboflow Darknet") / "train"
    expected_targets = read_split_targets(directory)
    assert run_nopad("detect", "--draw", directory / "drawn", directory).returncode == 0
    assert read_split_targets(directory) == expected_targets


def test_find_splits_follows_yaml_path_key(tmp_path):
    root = write_export(tmp_path, "YOLO without YAML")
    (file := tmp_path / "settings/mine.yaml").parent.mkdir()
    file.write_text(f"path: {root}\ntrain: images/train\nnames: [other, tea]")
    assert read_split_targets(file)["train"][0][0][0] == "tea"


@pytest.mark.parametrize(
    ("files", "data_path", "message"),
    [
        ({}, "absent", "absent: no such file or directory"),
        ({"set.zip": "PK"}, "set.zip", "an unpacked export's directory"),
        ({"annotations.xml": "<annotations/>"}, ".", "Export it in one of those formats"),
        (
            dict.fromkeys(("val2014.json", "val2017.json"), MINIMAL_COCO_JSON),
            ".",
            "could both be the val split",
        ),
        ({"a.yaml": YAML_CLASS_NAMES}, "a.yaml", "must have `names`, and `train` or `val`"),
        ({"a.yaml": "train: gone\n" + YAML_CLASS_NAMES}, ".", "the train path gone is missing"),
        ({"a.yaml": "names: [\ntrain: x"}, ".", "a.yaml: cannot read"),
        (
            dict.fromkeys(("a.yaml", "b.yaml"), "train: .\n" + YAML_CLASS_NAMES),
            ".",
            "give one of them",
        ),
    ],
)
def test_evaluate_rejects_invalid_data_path(tmp_path, files, data_path, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = run_nopad("evaluate", "--data", tmp_path / data_path)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--val-fraction", "0.5"), "conflicts with the validation set"),
        (("--images", "."), "--data cannot be combined with --images"),
    ],
)
def test_train_rejects_flags_that_conflict_with_data(tmp_path, flags, message):
    data = write_export(tmp_path, "COCO")
    assert (
        message in run_nopad("train", "--data", data, "--output", tmp_path / "run", *flags).stderr
    )


@given(image_count=st.integers(2, 60), fraction=st.floats(0.01, 0.99), seed=st.integers(0, 99))
def test_hold_out_is_seeded_and_keeps_augmented_copies_in_one_split(image_count, fraction, seed):
    def list_held_out(directory, seed):
        # Roboflow names the augmented copies of an image NAME_jpg.rf.HASH.jpg.
        files = [
            Path(directory, f"{index}_jpg.rf.{copy}.jpg")
            for index in range(image_count)
            for copy in "ab"
        ]
        images = [LabeledImage(file, (1, 1)) for file in files]
        (training,), validation = hold_out(
            [LabeledDataset(Path(directory), images=images)], fraction, seed
        )
        assert sorted(image.file for image in training.images + validation.images) == sorted(files)
        return [image.file.name for image in validation.images]

    names = list_held_out("here", seed)
    assert names == list_held_out("moved", seed)
    assert len(names) == 2 * len({name.partition(".")[0] for name in names})
    assert 0 < len(names) / 2 < image_count
    assert abs(len(names) / 2 - fraction * image_count) <= 1
    assert image_count < 30 or not 0.2 < fraction < 0.8 or names != list_held_out("here", seed + 1)
