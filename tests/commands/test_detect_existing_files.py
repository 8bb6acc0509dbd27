"""`--labels`, `--crops` and `--draw` never overwrite a user's file or another image's output.

The source index, `.nopad-sources`, records which image each label file was written for.
"""

import json
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from color_detector import (
    CELL_SIZE,
    USER_LABEL,
    assert_rejected,
    assert_succeeds,
    call_after_each_image,
    for_both_commands,
    read_class_ids,
    read_tree,
    run_python,
    working_directory,  # noqa: F401
    write_file,
    write_image,
)
from commands import run_app
from nopad._data.labels import read_labels

# This renameat2 always fails, as on NFS. If its target is 1.txt, it first creates that file, as a
# user might between the program's check and its rename.
FILE_SYSTEM_MOCK = r"""
#include <errno.h>
#include <stdio.h>
#include <string.h>
int renameat2(int source_fd, const char* source, int target_fd, const char* target, int flags) {
  if (strstr(target, "/1.txt")) {
    FILE* file = fopen(target, "w");
    fputs("corrected", file);
    fclose(file);
  }
  errno = EINVAL;
  return -1;
}
#ifdef NO_HARD_LINKS
int link(const char* source, const char* target) {
  errno = EPERM;
  return -1;
}
#endif
"""


@pytest.mark.parametrize("mock_macro", ["HARD_LINKS", "NO_HARD_LINKS"])
def test_existing_label_file_is_kept_if_file_system_lacks_rename_noreplace(mock_macro, monkeypatch):
    write_file("mock.c", FILE_SYSTEM_MOCK)
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-D{mock_macro}", "mock.c", "-o", "mock.so"])
    monkeypatch.setenv("LD_PRELOAD", str(Path("mock.so").absolute()))
    for index in range(3):
        write_image(f"photos/{index}.png", ["blue"])
    assert_succeeds(run_app, "--labels", "labels", "photos")
    assert Path("labels/1.txt").read_text() == "corrected"
    assert read_class_ids("labels/0.txt") == read_class_ids("labels/2.txt") == [2]
    expected = {".nopad-sources", "classes.txt", "0.txt", "1.txt", "2.txt"}
    assert read_tree("labels").keys() == expected


def test_files_created_during_run_are_kept_and_class_list_is_reloaded(monkeypatch):
    for index in range(3):
        write_image(f"photos/{index}.png", ["red"])
    user_files = {
        "labels/1.txt": USER_LABEL,
        "labels/classes.txt": "blue\nred\ngreen\nblack\n",
        "crops/red/1.crop1.jpg": "a crop from another program",
        "drawings/1.boxes.jpg": USER_LABEL,
        "results.txt": USER_LABEL,
    }

    def write_user_files(image_count):
        if image_count == 1:
            for path, contents in user_files.items():
                write_file(path, contents)

    call_after_each_image(monkeypatch, write_user_files)
    output_flags = ("--labels", "labels", "--crops", "crops", "--draw", "drawings")
    result = run_python("--model", "model", *output_flags, "--json", "results.txt", "photos")
    assert {path: Path(path).read_text() for path in user_files} == user_files
    assert read_class_ids("labels/2.txt") == [1]
    assert Image.open("crops/red/1.crop1-2.jpg").size == (CELL_SIZE, CELL_SIZE)
    (partial_path,) = Path().glob("results.txt.*.partial")
    assert (result.returncode, partial_path.name in result.stderr) == (1, True)
    assert len(json.loads(partial_path.read_text())) == 3


def test_labels_flag_rejects_label_file_of_different_image():
    write_image("camera1/0001.png", ["red"])
    write_image("camera2/0001.png", ["blue"])
    assert_succeeds(run_python, "--labels", "labels", "camera1")
    assert_rejected(run_python, "camera1/0001.png", "--labels", "labels", "camera2")
    Path("camera1").rename("moved")
    assert_succeeds(run_python, "--labels", "labels", "moved")


@for_both_commands
def test_crops_and_drawings_of_different_image_with_same_name_get_numeric_suffix(run):
    output_flags = ("--crops", "out", "--draw", "out")
    write_image("camera1/0001.png", ["red", "red"])
    write_image("camera2/0001.png", ["blue", "red", "red"], values=[255, 250, 245])
    assert_succeeds(run, *output_flags, "camera1")
    files_after_camera1 = read_tree("out")
    assert_succeeds(run, *output_flags, "camera2")
    files_after_camera2 = read_tree("out")
    assert files_after_camera1.items() <= files_after_camera2.items()
    assert files_after_camera2.keys() - files_after_camera1.keys() == {
        "0001.boxes-2.jpg",
        "blue/0001.crop1-2.jpg",
        "red/0001.crop2-2.jpg",
        "red/0001.crop3-2.jpg",
    }
    assert_succeeds(run, *output_flags, "camera2", "camera1")
    assert read_tree("out") == files_after_camera2


def test_changed_image_replaces_drawing_and_keeps_old_crops():
    for class_names in (["red"], ["red", "red"]):
        write_image("a.png", class_names)
        assert_succeeds(run_python, "--crops", "out", "--draw", "out", "a.png")
    expected = {"a.boxes.jpg", "red/a.crop1.jpg", "red/a.crop1-2.jpg", "red/a.crop2-2.jpg"}
    assert read_tree("out").keys() == expected


@for_both_commands
def test_labels_flag_skips_generated_crops_and_drawings(run):
    write_image("photos/a.png", ["red"])
    assert_succeeds(run, "--crops", "photos/crops", "--draw", "photos", "photos")
    write_image("photos/b.crop1.jpg", [])  # a user's image with the name of a crop
    assert_succeeds(run, "--labels", "labels", "--recursive", "photos")
    assert read_tree("labels", "*.txt").keys() == {"classes.txt", "a.txt", "b.crop1.txt"}
    assert len(read_labels(Path("labels"), Path("photos")).images) == 2
    assert_succeeds(run, "--labels", "crop_labels", "--recursive", "photos/crops")
    assert Path("crop_labels/red/a.crop1.txt").exists()


def test_edited_image_keeps_label_file_after_source_index_is_deleted():
    write_image("a.png", ["red"])
    assert_succeeds(run_python, "--labels", "labels", "a.png")
    write_file("labels/a.txt", USER_LABEL)
    write_file("a.png", Path("a.png").read_bytes() + b"metadata")
    assert_rejected(run_python, "delete labels/.nopad-sources", "--labels", "labels", "a.png")
    Path("labels/.nopad-sources").unlink()
    assert_succeeds(run_python, "--labels", "labels", "a.png")
    assert Path("labels/a.txt").read_text() == USER_LABEL


def test_crops_and_drawings_keep_subdirectories():
    for path in ("photos/a.png", "photos/x/a.png", "photos/x/y/a.png"):
        write_image(path, ["red"])
    assert_succeeds(run_python, "--crops", "crops", "--draw", "drawings", "--recursive", "photos")
    stems = ("a", "x/a", "x/y/a")
    assert read_tree("crops").keys() == {f"red/{stem}.crop1.jpg" for stem in stems}
    assert read_tree("drawings").keys() == {f"{stem}.boxes.jpg" for stem in stems}


@pytest.mark.parametrize(
    ("path", "contents"),
    [
        ("classes.txt", "helmet\n"),
        ("OBJ.NAMES", "helmet\n"),
        ("coco.names", "helmet\n"),
        ("data.yaml", '\ufeff"names" : [helmet]'),
        ("a.txt", "\ufeff\r\n# note\r\n0\t1\t1e-1\t1 1\r\n"),
        ("labels/background.txt", ""),
    ],
)
def test_json_output_must_not_overwrite_label_file_or_class_list(path, contents):
    write_file(path, contents)
    write_file("labels/other.txt", USER_LABEL)
    write_image("a.png", ["red"])
    assert_rejected(run_python, "contains labels", "--json", path, "a.png")
