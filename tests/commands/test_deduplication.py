"""Tests that duplicate labels are merged, and that an error names each unusable label file."""

import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

import nopad
from commands import run_nopad
from models import make_small_rcnn

LEFT_BOX, RIGHT_BOX = ".25 .5 .25 .5\n", ".75 .5 .25 .5\n"  # YOLO (cx, cy, width, height)
PERSON_LINE, OTHER_PERSON_LINE = f"0 {LEFT_BOX}", f"0 {RIGHT_BOX}"
YAML_CLASS_NAMES = "names: [person, dog]\n"


def make_coco(*files, boxes=((8, 16, 16, 32),), ids=None, **annotation_fields):
    ids = ids or range(len(files))
    annotations = [{"image_id": id, "category_id": 1, "bbox": box} for id in ids for box in boxes]
    return json.dumps(
        {
            "images": [{"id": id, "file_name": name} for id, name in zip(ids, files, strict=True)],
            "annotations": [annotation | annotation_fields for annotation in annotations],
            "categories": [{"id": 1, "name": "person"}],
        }
    )


def make_voc(file="", x_mins=(9,), objects_template="{}"):
    box = "<bndbox><xmin>{}</xmin><ymin>9</ymin><xmax>50</xmax><ymax>50</ymax></bndbox>"
    objects = "".join(
        f"<object><name>person</name>{box.format(x_min)}</object>" for x_min in x_mins
    )
    return f"<annotation><filename>{file}</filename>{objects_template.format(objects)}</annotation>"


def make_yolo_files(directory, label_text=PERSON_LINE, class_list=None):
    class_list_file = {f"labels/{directory}/classes.txt": class_list} if class_list else {}
    return {
        f"images/{directory}/a.png": None,
        f"labels/{directory}/a.txt": label_text,
    } | class_list_file


def write_files(files):
    """Write {path: contents} in the directory "set". None is an image, and a Path a symlink."""
    for name, contents in files.items():
        (file := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            Image.new("RGB", (64, 64)).save(file)
        elif isinstance(contents, Path):
            file.symlink_to(contents)
        else:
            file.write_text(contents)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    file = tmp_path_factory.mktemp("model") / "model"
    rcnn = nopad.from_torchvision(make_small_rcnn(stages=(1,)))
    nopad.save(rcnn, file, ["background", "person", "dog", "#1"])
    return file


@pytest.fixture(scope="module")
def detector(model_path):
    return nopad.Detector(model_path, min_size=32, max_size=32)


IMAGE_AND_CLASS_LIST = {"a.png": None, "classes.txt": "person\ndog\n"}
COCO_TRAIN = {"images/a.png": None, "annotations/instances_train.json": make_coco("a.png")}

# Description -> (files, the expected number of person objects).
OBJECT_COUNT_CASES = {
    "rows written twice": (
        IMAGE_AND_CLASS_LIST | {"a.txt": (PERSON_LINE + OTHER_PERSON_LINE) * 2},
        2,
    ),
    "a box and its polygon": (
        IMAGE_AND_CLASS_LIST | {"a.txt": PERSON_LINE + "0 .125 .25 .375 .25 .375 .75 .125 .75"},
        1,
    ),
    "two polygons in one box": (
        IMAGE_AND_CLASS_LIST | {"a.txt": "0 0 0 .5 0 .5 .5\n0 0 0 0 .5 .5 .5"},
        2,
    ),
    "a closed triangle": (IMAGE_AND_CLASS_LIST | {"a.txt": "0 .4 .4 .6 .4 .6 .6 .4 .4"}, 1),
    "one box of two classes": (IMAGE_AND_CLASS_LIST | {"a.txt": f"1 {LEFT_BOX}{PERSON_LINE}"}, 1),
    "an object twice": ({"a.png": None, "a.xml": make_voc(x_mins=(9, 9, 20))}, 2),
    "a copy of an XML file": (
        {"a.png": None, "a.xml": make_voc("a.png"), "b.xml": make_voc("a.png")},
        1,
    ),
    "objects in a wrapper": (
        {"a.png": None, "a.xml": make_voc(objects_template="<objects>{}</objects>")},
        1,
    ),
    "tags in uppercase": ({"a.png": None, "a.xml": make_voc().replace("object", "Object")}, 1),
    "an image under two ids": ({"a.png": None, "x.json": make_coco("a.png", "./a.png")}, 1),
    "an entry twice": ({"a.png": None, "x.json": make_coco("a.png", "a.png", ids=[1, 1])}, 1),
    "a path from another machine twice": (
        {"a.png": None, "x.json": make_coco("/old/a.png", "/old/a.png")},
        1,
    ),
    "a link to an image": (
        IMAGE_AND_CLASS_LIST | {"b.png": Path("a.png"), "a.txt": PERSON_LINE, "b.txt": PERSON_LINE},
        1,
    ),
    "a directory named twice": (
        make_yolo_files("x")
        | {
            "val.txt": "images/x/a.png",
            "data.yaml": "val: [images/x, val.txt]\n" + YAML_CLASS_NAMES,
        },
        1,
    ),
    "a class list for each directory": (
        make_yolo_files("monday", PERSON_LINE, "person\ndog")
        | make_yolo_files("tuesday", f"1 {LEFT_BOX}", "dog\nPerson"),
        2,
    ),
    "a class list for only the second directory": (
        make_yolo_files("a") | make_yolo_files("b", PERSON_LINE, "person"),
        2,
    ),
    "a class list in another order than data.yaml": (
        make_yolo_files("val", f"1 {LEFT_BOX}", "dog\nperson")
        | {"data.yaml": "val: images/val\n" + YAML_CLASS_NAMES},
        1,
    ),
    "comments among names": (
        IMAGE_AND_CLASS_LIST
        | {"classes.txt": "# all\n#1\n# and\nperson\n", "a.txt": f"1 {LEFT_BOX}"},
        1,
    ),
    "CR CR LF line endings": (
        IMAGE_AND_CLASS_LIST
        | {"classes.txt": "dog\r\r\nperson\r\r\ncat", "a.txt": f"1 {LEFT_BOX}"},
        1,
    ),
    "an image called classes": (
        {"classes.png": None, "classes.txt": PERSON_LINE, "obj.names": "person"},
        1,
    ),
    "listed labels in uppercase": (
        make_yolo_files("x", PERSON_LINE, "person")
        | {"images/x/b.png": None, "labels/x/b.TXT": PERSON_LINE}
        | {"val.txt": "images/x/a.png\nimages/x/b.png"},
        2,
    ),
    "a listed file name that starts with #": (
        IMAGE_AND_CLASS_LIST
        | {"a.txt": PERSON_LINE, "#b.png": None, "#b.txt": PERSON_LINE, "val.txt": "a.png\n#b.png"},
        2,
    ),
}


@pytest.mark.parametrize(
    ("files", "expected_count"), OBJECT_COUNT_CASES.values(), ids=OBJECT_COUNT_CASES
)
def test_evaluate_counts_each_object_once(detector, files, expected_count):
    write_files(files)
    assert nopad.evaluate(detector, data="set")["classes"]["person"]["objects"] == expected_count


def test_nested_split_is_excluded_from_outer_split(detector):
    write_files(
        IMAGE_AND_CLASS_LIST
        | {
            "a.txt": PERSON_LINE,
            "valid/a.png": None,
            "valid/a.txt": PERSON_LINE + OTHER_PERSON_LINE,
        }
    )
    metrics = (nopad.evaluate(detector, data="set", split=split) for split in ("train", "val"))
    assert [result["classes"]["person"]["objects"] for result in metrics] == [1, 2]


VOC_TRAIN = {
    "JPEGImages/a.png": None,
    "Annotations/a.xml": make_voc(),
    "ImageSets/Main/train.txt": "a",
}
YOLO_TRAIN = make_yolo_files("train", PERSON_LINE, "person")

# Description -> (files, a substring of the expected error).
ERROR_CASES = {
    **{
        f"a validation file of {text!r}": (
            COCO_TRAIN | {"annotations/instances_val.json": text},
            "instances_val.json",
        )
        for text in ("", "{}", "[1]", '// new\n{"images": []}', '{"info": {"ye')
    },
    "a malformed file next to an older one": (
        COCO_TRAIN
        | {"annotations/instances_val.json": "", "annotations/val_old.json": make_coco("a.png")},
        "instances_val.json",
    ),
    "a malformed file in a split's directory": (
        {f"{split}/a.png": None for split in ("train", "valid")}
        | {"train/_annotations.coco.json": make_coco("a.png"), "valid/_annotations.coco.json": ""},
        "valid/_annotations.coco.json",
    ),
    "an empty JSON as a split's only label file": (
        {f"{split}/a.png": None for split in ("train", "valid")}
        | {"train/boxes.json": make_coco("a.png"), "valid/boxes.json": ""},
        "valid/boxes.json",
    ),
    "an empty result.json as the only label file": (
        {"images/a.png": None, "result.json": ""},
        "result.json",
    ),
    "a compressed validation file": (COCO_TRAIN | {"annotations/val.json.gz": "x"}, "val.json.gz"),
    "a malformed test file": (COCO_TRAIN | {"test.csv": "x"}, "test.csv"),
    "validation images without labels": (YOLO_TRAIN | {"images/val/a.png": None}, "images/val"),
    "a validation directory that is missing": (
        YOLO_TRAIN | {"data.yaml": "train: images/train\nval: gone\n" + YAML_CLASS_NAMES},
        "data.yaml",
    ),
    "a validation list without names": (
        YOLO_TRAIN | {"data.yaml": "train: images/train\nval:\n  - other\nnc: 1"},
        "data.yaml",
    ),
    "one of two validation paths is missing": (
        make_yolo_files("x") | {"data.yaml": "val: [images/x, gone]\n" + YAML_CLASS_NAMES},
        "gone",
    ),
    "a missing val path whose suffix is the train path": (
        YOLO_TRAIN
        | {"data.yaml": "train: images/train\nval: /other/images/train\n" + YAML_CLASS_NAMES},
        "/other/images/train",
    ),
    "validation images that exist only in the train directory": (
        {
            "images/train/a.png": None,
            "train.json": make_coco("a.png"),
            "val.json": make_coco("a.png"),
        },
        "a.png: no such file",
    ),
    "a key twice in YAML": (
        make_yolo_files("x") | {"data.yaml": "val: images/x\nnames:\n 0: dog\n 0: person"},
        'data.yaml: cannot read class names: the key "0" occurs twice',
    ),
    "a key twice in JSON": (
        {"a.png": None, "x.json": make_coco("a.png")[:-1] + ', "annotations": []}'},
        '"annotations" occurs twice',
    ),
    "xyxy boxes in COCO": (
        {"a.png": None, "x.json": make_coco("a.png", boxes=[(30, 30, 60, 60), (40, 9, 60, 20)])},
        "x.json has errors:\n  1 x a dataset whose boxes are corners",
    ),
    "a VOC filename that names another image": (
        {"a.png": None, "a.xml": make_voc("a.png"), "b.xml": make_voc("a.png", [20])},
        "labels with no image, such as b.xml",
    ),
    "a listed id with a dot": (VOC_TRAIN | {"ImageSets/Main/val.txt": "a.1"}, "a.1.xml"),
    "two boxes in one object": (
        {"a.png": None, "a.xml": re.sub("<bndbox>.*</bndbox>", r"\g<0>\g<0>", make_voc())},
        "a.xml, object 1",
    ),
    "another tool's XML among VOC": (
        {"a.png": None, "a.xml": make_voc(), "b.png": None, "b.xml": "<doc/>"},
        "b.xml",
    ),
    "YOLO among VOC": (
        IMAGE_AND_CLASS_LIST | {"a.xml": make_voc(), "b.png": None, "b.txt": PERSON_LINE},
        "b.txt",
    ),
    "LabelMe among YOLO": (
        IMAGE_AND_CLASS_LIST | {"a.txt": PERSON_LINE, "b.png": None, "b.json": '{"shapes": [{}]}'},
        "b.json",
    ),
    "two label files for an image": (
        IMAGE_AND_CLASS_LIST | {"a.txt": PERSON_LINE, "a.TXT": OTHER_PERSON_LINE},
        "a.TXT",
    ),
    "one listed label file for two images": (
        IMAGE_AND_CLASS_LIST | {"a.jpg": None, "a.txt": PERSON_LINE, "val.txt": "a.png\na.jpg"},
        "labels that match several images",
    ),
    "a directory without a list, next to two that disagree": (
        make_yolo_files("a", PERSON_LINE, "person\ndog")
        | make_yolo_files("b", PERSON_LINE, "dog\nperson")
        | make_yolo_files("c"),
        "labels/c",
    ),
    "a class list that conflicts with the YAML": (
        make_yolo_files("val", PERSON_LINE, "cat\nperson")
        | {"data.yaml": "val: images/val\n" + YAML_CLASS_NAMES},
        "val/classes.txt",
    ),
    "a blank line among names": (
        IMAGE_AND_CLASS_LIST | {"classes.txt": "\nperson", "a.txt": PERSON_LINE},
        "blank",
    ),
    "a # line that may be a class name": (
        IMAGE_AND_CLASS_LIST | {"classes.txt": "#dog\nperson", "a.txt": PERSON_LINE},
        "#dog",
    ),
    **{
        f"the extra columns {extra}": (
            IMAGE_AND_CLASS_LIST | {"a.txt": f"0 .3 .5 .2 .6 {extra}"},
            "extra columns",
        )
        for extra in (".9", ".9 1", ".9 7", ".9 .8", "0 0", ".9 0 0 0", ".9 .1 .1 .05 .8 1")
    },
    "a file with track ids among polygon files": (
        IMAGE_AND_CLASS_LIST
        | {"a.txt": "".join(f"0 .1 .1 .{x} .1 .{x} .5 .1 .5\n" for x in range(3, 9))}
        | {"b.png": None, "b.txt": "".join(f"0 .{x} .5 .2 .2 .9 0\n" for x in range(3, 7))},
        "b.txt, line 1",
    ),
    "a polygon with a confidence and a track": (
        IMAGE_AND_CLASS_LIST | {"a.txt": "0 .1 .1 .5 .1 .5 .5 .1 .5 .9 1"},
        "extra columns",
    ),
}


@pytest.mark.parametrize(("files", "message"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_evaluate_error_mentions_unreadable_file(detector, files, message):
    write_files(files)
    with pytest.raises(ValueError, match=re.escape(message)):
        nopad.evaluate(detector, data="set")


def test_evaluate_reports_missing_split_of_nested_yaml(detector, tmp_path):
    yaml_text = f"train: {tmp_path}/set/images/train\nval: gone\n{YAML_CLASS_NAMES}"
    write_files(YOLO_TRAIN | {"../other/unpacked/data.yaml": yaml_text})
    with pytest.raises(ValueError, match="yaml should be the val split"):
        nopad.evaluate(detector, data="other")


def test_metrics_file_and_empty_yaml_keys_are_not_splits(detector):
    write_files(COCO_TRAIN | {"notes.yaml": "val:  # later\ntest: ''\nvalid: []\nnc: 1"})
    first_run_metrics, second_run_metrics = (
        nopad.evaluate(detector, data="set", json="set/val.json") for _ in range(2)
    )
    assert first_run_metrics == second_run_metrics


@pytest.mark.parametrize(
    ("other_files", "unused_path"),
    [
        (make_yolo_files("."), "set/labels/a.txt"),
        ({"night/a.png": None, "night/a.txt": PERSON_LINE}, "set/night"),
        ({"images/test/a.png": None}, "set/images/test"),
    ],
)
def test_evaluate_warns_of_labels_outside_splits(detector, capsys, other_files, unused_path):
    write_files(YOLO_TRAIN | make_yolo_files("val", PERSON_LINE, "person") | other_files)
    nopad.evaluate(detector, data="set")
    assert f"{unused_path} is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("annotation_fields", "expected_size_range"),
    [
        *(({"area": area}, "medium") for area in (0, 1, -1, 0.4, 64 * 64 * 9)),
        ({"area": 900}, "small"),
        ({"area": 90, "segmentation": [[9, 9, 49, 9, 49, 49, 9, 49]]}, "medium"),
        ({"area": 40, "segmentation": [[9, 9, 49, 47, 49, 49]]}, "small"),
    ],
    ids=str,
)
def test_coco_area_is_kept_when_consistent_with_box(
    detector, annotation_fields, expected_size_range
):
    write_files(
        {"a.png": None, "x.json": make_coco("a.png", boxes=[(9, 9, 40, 40)], **annotation_fields)}
    )
    metrics = nopad.evaluate(detector, data="set")
    assert [name for name in ("small", "medium", "large") if metrics[f"AP_{name}"] is not None] == [
        expected_size_range
    ]


def test_coco_area_is_dropped_when_constant(detector):
    boxes = [(0, 0, size, size) for size in (40, 50, 60)]
    write_files({"a.png": None, "x.json": make_coco("a.png", boxes=boxes, area=100)})
    assert nopad.evaluate(detector, data="set")["AP_small"] is None


def run_train(model_path, *flags):
    common_flags = ("--weights", model_path, "--output", "run", "--min-size", 32, "--epochs", 1)
    return run_nopad("train", *common_flags, *flags)


def test_train_merges_image_shared_by_two_datasets(model_path):
    write_files(
        IMAGE_AND_CLASS_LIST
        | {"a.txt": f"{PERSON_LINE}1 {RIGHT_BOX}", "x.json": make_coco("a.png")}
    )
    flags = (("--images", "set", "--annotations", path) for path in ("set/x.json", "set"))
    assert "1 images with 2 boxes of 2 classes" in run_train(model_path, *sum(flags, ())).stdout


def test_train_rejects_malformed_validation_file(model_path):
    write_files(COCO_TRAIN | {"annotations/instances_val.json": ""})
    result = run_train(model_path, "--data", "set")
    assert (result.returncode, "instances_val.json" in result.stderr) == (1, True)


def test_resume_from_old_label_reader_merges_duplicates_and_restarts_epoch(model_path):
    # The first run simulates an early release, which parsed the comment "# all" as a class.
    write_files(IMAGE_AND_CLASS_LIST | {"classes.txt": "all\nperson", "a.txt": PERSON_LINE})
    run_train(model_path, "--data", "set", "--val-fraction", 0)
    write_files({"classes.txt": "# all\nperson", "a.txt": PERSON_LINE * 2})
    contents = torch.load("run/checkpoint.pt") | {"format_version": 1}
    contents["position"]["step"] = 1
    torch.save(contents, "run/checkpoint.pt")
    for epochs in (2, 3):
        result = run_nopad("train", "--output", "run", "--resume", "--epochs", epochs)
        assert "1 images with 1 boxes of 2 classes" in result.stdout, result.stderr
        assert f"Resuming at step 1 of epoch {epochs}" in result.stdout
        assert ("duplicate labels are now merged" in result.stderr) == (epochs == 2)
