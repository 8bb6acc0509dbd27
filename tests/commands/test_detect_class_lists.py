"""`--labels` takes its class ids from the nearest class list, such as classes.txt or data.yaml."""

import json
import random
from pathlib import Path

import pytest

from color_detector import (
    CLASS_NAMES,
    USER_LABEL,
    assert_rejected,
    assert_succeeds,
    read_class_ids,
    read_tree,
    run_python,
    working_directory,  # noqa: F401
    write_file,
    write_image,
)
from commands import run_app
from nopad._data.labels import read_labels

CATEGORIES = [{"id": 2, "name": "red"}, {"id": 0, "name": "blue"}, {"id": 1, "name": "green"}]
LABEL_STUDIO_NOTES = json.dumps({"categories": CATEGORIES})
CLASS_LISTS = {
    "CRLF and BOM": {"labels/classes.txt": "\ufeffblue\r\ngreen\r\nred\r\n\r\n"},
    "CR, no final newline": {"labels/classes.txt": "blue\rgreen\rred"},
    "spelling and comments": {"labels/Classes.txt": "# colors\n BLUE\xa0\nGreen\n## x\nr_ed\n"},
    "doubled line ends": {"labels/obj.names": "blue\r\r\ngreen\r\r\nred\r\r\n"},
    "Roboflow": {"labels/_darknet.labels": "blue\ngreen\nred"},
    "Label Studio": {"classes.txt": "red\ngreen\nblue\n", "notes.json": LABEL_STUDIO_NOTES},
    "YAML list": {"data.yaml": "nc: 3\nnames: ['blue', green, \"red\"]  # colors\n"},
    "YAML mapping": {"data.yml": "\ufeffnames:\r\n  2: red\r\n  0: blue\r\n  1: green\r\n"},
    "nearest of two lists": {
        "labels/classes.txt": "blue\ngreen\nred",
        "classes.txt": "red\ngreen\nblue",
    },
    "with unrelated YAML": {"data.yaml": "names:\n- blue\n- green\n- red", "ci.yaml": "a: [b"},
}


@pytest.mark.parametrize(
    ("run", "case_name"),
    [(run_python, case_name) for case_name in CLASS_LISTS]
    + [
        (run_app, case_name)
        for case_name in CLASS_LISTS
        if "YAML" in case_name or "spelling" in case_name
    ],
)
def test_labels_flag_uses_class_ids_of_existing_class_list(run, case_name):
    for path, contents in (CLASS_LISTS[case_name] | {"labels/old.txt": USER_LABEL}).items():
        write_file(path, contents)
    write_image("photos/new.png", ["red", "blue", "green", "red"])
    files_before = read_tree(".")
    assert_succeeds(run, "--labels", "labels", "photos")
    assert read_class_ids("labels/new.txt") == [2, 0, 1, 2]
    files_after = read_tree(".")
    # "/." excludes hidden files, such as the index labels/.nopad-sources.
    assert {
        path
        for path in files_after
        if files_after[path] != files_before.get(path) and "/." not in path
    } == {"labels/new.txt"}


def test_labels_flag_round_trips_through_reader_with_random_class_lists():
    rng = random.Random(0)
    for index in range(25):
        names = [*CLASS_NAMES, *rng.sample(["cat", "", "#1 nut", "7", "é"], 2)]
        rng.shuffle(names)
        lines = [rng.choice(["", " ", "\t", "\u3000"]) + name.upper() for name in names]
        lines.insert(rng.randrange(5), "# comment")
        line_end = rng.choice(["\n", "\r\n", "\r", "\u2028"])
        text = rng.choice(["", "\ufeff"]) + line_end.join(lines)
        write_file(f"{index}/classes.txt", text + line_end * rng.randrange(3))
        expected = rng.choices(CLASS_NAMES, k=5)
        write_image(f"{index}/image.png", expected)
        assert_succeeds(run_python, "--labels", index, index)
        dataset = read_labels(Path(str(index)), Path(str(index)))
        annotations = sorted(dataset.images[0].annotations, key=lambda annotation: annotation.box)
        assert [
            dataset.categories[annotation.category].lower() for annotation in annotations
        ] == expected


def test_labels_flag_in_subdirectory_uses_nearest_class_list():
    write_file("labels/first/classes.txt", "blue\ngreen\nred\n")
    write_file("labels/first/old.txt", USER_LABEL)
    for path in ("photos/first/deep/a.png", "photos/second/a.png"):
        write_image(path, ["red"])
    assert_succeeds(run_python, "--labels", "labels", "--recursive", "photos")
    assert read_class_ids("labels/first/deep/a.txt") == [2]
    assert read_class_ids("labels/second/a.txt") == [0]


def test_labels_flag_uses_data_yaml_only_inside_its_dataset():
    write_file("data.yaml", "train: images/train\nnames: [blue, red]\n")
    write_image("images/val/a.png", ["red", "green", "blue"])
    result = assert_succeeds(run_python, "--labels", "labels/val", "images/val")
    assert read_class_ids("labels/val/a.txt") == [1, 0]
    assert "green" in result.stderr
    assert not Path("labels/val/classes.txt").exists()
    assert_succeeds(run_python, "--labels", "other", "images/val")
    assert read_class_ids("other/a.txt") == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/sub/old.txt": "\ufeff# note\n" + USER_LABEL}, "no class list"),
        ({"labels/old.txt": USER_LABEL, "data.yaml": "names: [helmet]"}, 'no class "red"'),
        ({"labels/classes.txt": "red\ngreen\nnavy\n"}, 'no class "blue"'),
        ({"labels/classes.txt": "red", "labels/obj.names": "blue"}, "different class names"),
        ({"labels/classes.txt": "red\n#green\nblue"}, "a name or a comment"),
        ({"labels/classes.txt": "red\ngreen\nblue".encode("utf-16")}, "UTF-8"),
        ({"labels/data.yaml": "names: [red, green"}, "data.yaml"),
    ],
)
def test_labels_flag_rejects_directory_with_ambiguous_class_ids(files, message):
    for path, contents in files.items():
        write_file(path, contents)
    write_image("a.png", ["red"])
    assert_rejected(run_python, message, "--labels", "labels", "a.png")


def test_labels_flag_rejects_symlinked_label_files_without_class_list():
    write_file("elsewhere/old.txt", USER_LABEL)
    write_image("a.png", ["red"])
    Path("labels").mkdir()
    Path("labels/parent").symlink_to("..")
    assert_succeeds(run_python, "--labels", "labels", "a.png")
    Path("merged").mkdir()
    Path("merged/loop").symlink_to(".")
    Path("merged/day1").symlink_to("../elsewhere")
    assert_rejected(run_python, "day1/old.txt", "--labels", "merged", "a.png")


def test_labels_flag_in_linked_directory_uses_dataset_class_list():
    write_file("dataset/data.yaml", "train: images/train\nnames: [blue, green, red]\n")
    write_image("dataset/images/train/a.png", ["red"])
    Path("disk/storage").mkdir(parents=True)
    Path("dataset/labels").symlink_to("../disk/storage")
    assert_succeeds(run_python, "--labels", "dataset/labels/train", "dataset/images/train")
    assert read_class_ids("disk/storage/train/a.txt") == [2]


def test_class_missing_from_list_is_rejected_unless_excluded_by_classes_flag():
    write_file("labels/classes.txt", "navy\nred\n")
    write_image("a.png", ["red", "blue"])
    assert_rejected(run_python, "--classes", "--labels", "labels", "a.png")
    assert_succeeds(run_python, "--labels", "labels", "a.png", "--classes", "red")
    assert read_class_ids("labels/a.txt") == [1]
