"""Tests the label readers on the quirks of CVAT, Label Studio, Roboflow and Darknet."""

import json
import math
import re
import shutil
from itertools import product

import numpy as np
import pytest

from label_files import EXPECTED, DatasetDirectory
from nopad._data.labels import ReadOptions
from nopad._data.labels.extra_columns import has_extra_columns


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "work/set").mkdir(parents=True)
    return DatasetDirectory(tmp_path / "work/set")


def assert_read_error(dataset, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        dataset.read()


def test_coco_accepts_quoted_numbers(dataset):
    expected = dataset.write("coco").read()
    for annotation in dataset.document["annotations"]:
        for key in ("bbox", "keypoints"):
            annotation[key] = [f"{value:.2f}" for value in annotation[key]]
        annotation["segmentation"] = [list(map(str, annotation["segmentation"][0]))]
        annotation["iscrowd"] = "0"
    assert dataset.write("coco").read() == expected


@pytest.mark.parametrize(
    "path_template",
    [r"..\..\studio\media\upload\2\{}", "images/{}", "/data/local-files/?d=my%20set/{}", "%{}"],
)
def test_coco_resolves_paths_from_another_machine(dataset, path_template):
    for image in dataset.document["images"]:
        # "%3" + "0.png" is the URL encoding of "0.png".
        name = "3" + image["file_name"] if path_template == "%{}" else image["file_name"]
        image["file_name"] = path_template.format(name)
    assert dataset.write("coco").read_targets() == EXPECTED


def test_coco_rejects_ambiguous_or_mismatched_image_path(dataset):
    for name in ("a", "b"):
        (dataset.images / name).mkdir()
        shutil.copy(dataset.images / "0.png", dataset.images / name / "x.png")
    dataset.document["images"][0]["file_name"] = "/old/b/x.png"
    assert dataset.write("coco").read().images[-1].file == dataset.images / "b/x.png"
    dataset.document["images"][0]["file_name"] = "/old/x.png"
    assert_read_error(dataset.write("coco"), "an ambiguous image name")
    dataset.document["images"][0]["file_name"] = "day2/1.png"
    assert_read_error(dataset.write("coco"), "day2/1.png: no such file; --skip-bad-files")
    shutil.move(dataset.images / "a/x.png", dataset.images / "a/y.png")
    dataset.document["images"][0]["file_name"] = "b/y.png"
    assert_read_error(dataset.write("coco"), "b/y.png: no such file")


@pytest.mark.parametrize(
    ("degrees", "expected_box"),
    [(90.0, [58, 5, 62, 35]), (180, [45, 18, 75, 22]), (-45, [47.98, 7.98, 72.02, 32.02])],
)
def test_rotated_box_becomes_axis_aligned_bounds(dataset, degrees, expected_box):
    rotated_fields = {
        "bbox": [45, 18, 30, 4],
        "segmentation": [],
        "attributes": {"rotation": degrees},
    }
    dataset.document["annotations"][0] |= rotated_fields
    assert dataset.write("coco").read_targets()[0][0][1] == pytest.approx(expected_box, abs=0.01)
    file = dataset.write("voc").labels / "0.xml"
    rotation_xml = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    file.write_text(
        file.read_text().replace("</obj", f"<attributes>{rotation_xml}</attributes></obj")
    )
    assert dataset.read_targets()[0][0][1] == pytest.approx(expected_box, abs=0.01)


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_reader_rejects_normalized_boxes(dataset, format):
    for annotation in dataset.document["annotations"]:
        annotation["bbox"] = [0.1, 0.3, 0.4, 0.2]
    assert_read_error(dataset.write(format), "fractions of the image's size, and must be pixels")


def test_coco_warns_of_xyxy_box(dataset, capsys):
    dataset.document["annotations"][0]["bbox"] = [80, 8, 104, 32]
    dataset.write("coco").read()
    assert "1 x a box far beyond its image (corners" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/_darknet.labels", "other\ncafé"),
        ("obj.names", "other\r\ncafé\r\n\r\n"),
        ("../data.yaml", "nc: 2\nnames:\n  1: café\n  0: other"),
        ("notes.json", '{"categories": [{"id": 1, "name": "café"}, {"id": 0, "name": "x"}]}'),
    ],
)
def test_yolo_finds_and_reports_class_list(dataset, name, text, capsys):
    (dataset.write("yolo").labels / "classes.txt").unlink()
    (file := (dataset.labels.parent / name).resolve()).write_text(text)
    (dataset.labels / "deploy.yaml").write_text("kind: Service\n---\nkind: Job\n")
    (dataset.labels / "chart.yml").write_text("a: {{ .Values.a }}: [")
    assert dataset.read_targets() == EXPECTED
    assert f"class names are from {file}\n" in capsys.readouterr().err


def test_yolo_warns_without_class_list(dataset, capsys):
    (dataset.write("yolo").labels / "classes.txt").unlink()
    assert dataset.read().categories == {1: "1"}
    assert "their ids are the names" in capsys.readouterr().err


def test_label_studio_ids_override_class_list_order(dataset):
    (dataset.write("yolo").labels / "classes.txt").write_text("café\nother\n")
    notes = {"categories": [{"id": "1", "name": "café"}, {"id": "0", "name": "other"}]}
    (dataset.labels / "notes.json").write_text(json.dumps(notes))
    assert dataset.read_targets() == EXPECTED


def test_yaml_class_names_stay_strings(dataset):
    (dataset.write("yolo").labels / "classes.txt").unlink()
    (dataset.labels / "data.yaml").write_text("names: [on, off, yes, no, 010, 1.10, null]")
    assert " ".join(dataset.read().categories.values()) == "on off yes no 010 1.10 null"
    (dataset.labels / "data.yaml").write_text("names: [on, off")
    assert_read_error(dataset, "data.yaml: cannot read class names")


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_reader_ignores_unrelated_files(dataset, format):
    dataset.write(format)
    (dataset.labels / "0.png.aux.xml").write_text("<PAMDataset/>")
    (dataset.labels / "README.roboflow.txt").write_text("4 images, exported in 2024")
    (dataset.labels / "train.txt").write_text("data/0.png\n")
    (dataset.images / "1.png").rename(dataset.images / "1.jfif")
    assert dataset.read_targets() == EXPECTED


def test_cvat_xml_error_mentions_root_tag(dataset):
    (dataset.labels / "annotations.xml").write_text("<annotations><version/></annotations>")
    dataset.source = dataset.labels
    assert_read_error(dataset, "annotations.xml is a <annotations>")


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_reader_visits_each_symlinked_directory_once(dataset, format, tmp_path):
    for directory in (dataset.images, dataset.write(format).labels):
        (target := tmp_path / f"far {directory.name}").mkdir()
        shutil.move(next(directory.glob("3.*")), target)
        (directory / "day2").symlink_to(target)
        (target / "back").symlink_to(directory)
        (directory / "loop").symlink_to("loop")
    assert dataset.read_targets() == EXPECTED


@pytest.mark.parametrize(
    "text",
    ["# a split\n3\n\n1\n", "3 -1\n1  1\n", "3.png\n1.png", "JPEGImages/3.png\nJPEGImages/1.png"],
)
def test_voc_list_accepts_each_entry_format(dataset, text):
    root = dataset.labels.parent
    dataset.write("voc").labels.rename(root / "annotations")
    dataset.source = root / "ImageSets/Main/val.txt"
    dataset.source.parent.mkdir(parents=True)
    dataset.source.write_text(text)
    assert dataset.read_targets() == EXPECTED[1::2]


@pytest.mark.parametrize("labels_next_to_images", [False, True])
@pytest.mark.parametrize("prefix", ["data/obj_train_data/", "./images/", "C:\\set\\images\\"])
def test_darknet_list_resolves_each_path_prefix(dataset, prefix, labels_next_to_images):
    dataset.write("yolo")
    if labels_next_to_images:
        for file in list(dataset.labels.iterdir()):
            shutil.move(file, dataset.images)
    dataset.source = dataset.labels.parent / "train.txt"
    dataset.source.write_text(f"{prefix}3.png\r\n{prefix}1.png\r\n")
    assert dataset.read_targets() == EXPECTED[1::2]


@pytest.mark.parametrize("points", [".68 .55 .72 .55 .7 .6", "-1 -1 -1 -1 -1 -1"])
def test_yolo_keypoints_without_kpt_shape_are_not_read_as_polygon(dataset, points):
    (dataset.write("yolo").labels / "0.txt").write_text(f"1 .7 .6 .1 .2 {points}")
    assert_read_error(dataset, "give their kpt_shape")
    (dataset.labels.parent / "data.yaml").write_text("names: [other, café]\nkpt_shape: [3, 2]")
    assert dataset.read_targets()[0] == [("café", [78, 20, 90, 28])]


def test_has_extra_columns_rarely_flags_convex_polygons():
    # Extra columns are values after a YOLO box, such as a confidence, a track id or keypoints.
    # A thin quadrilateral can also parse as a box with keypoints, so some false positives remain.
    is_flagged = []
    for seed, vertex_count in product(range(200), range(4, 31)):
        rng = np.random.default_rng(seed)
        center, radii = rng.uniform(0.2, 0.8, 2), rng.uniform(0.02, 0.2, 2)
        angles = rng.uniform(0, math.tau) + np.arange(vertex_count) * math.tau / vertex_count
        points = center + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
        is_flagged.append(has_extra_columns(points.ravel().tolist()))
    assert np.mean(is_flagged) < 0.002


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_skip_bad_files_drops_unreadable_images(dataset, format, capsys):
    dataset.write(format)
    (dataset.images / "0.png").unlink()
    (dataset.images / "2.png").write_bytes(b"\x89PNG")
    assert_read_error(dataset, "--skip-bad-files")
    labels = dataset.read(ReadOptions(skip_bad_files=True))
    assert [image.file.name for image in labels.images] == ["1.png", "3.png"]
    assert "an unreadable image" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["garden\xa0hose", "hose ", "", None])
def test_reader_warns_of_class_name_that_is_blank_or_has_invisible_characters(
    dataset, name, capsys
):
    dataset.document["categories"][0]["name"] = name
    dataset.write("coco").read()
    assert "1 x a class name that is blank or has hidden" in capsys.readouterr().err


def test_darknet_list_keeps_cvat_subsets_separate(dataset):
    root = dataset.write("yolo").labels.parent
    shutil.copytree(dataset.images, root / "obj_valid_data")
    shutil.copy(dataset.labels / "0.txt", root / "obj_valid_data")
    dataset.source = root / "valid.txt"
    dataset.source.write_text("data/obj_valid_data/0.png")
    assert [image.file for image in dataset.read().images] == [root / "obj_valid_data/0.png"]


def test_yolo_ignores_rare_image_formats_and_unrelated_class_lists(dataset):
    dataset.write("yolo")
    for name in ("0.HEIC", "0_depth.pgm"):
        (dataset.images / name).write_bytes(b"")
    (dataset.labels / "coco.names").write_text("person\nbicycle")
    assert dataset.read_targets() == EXPECTED
