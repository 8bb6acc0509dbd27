"""Tests that each label format and encoding gives the same targets, or a precise error."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from label_files import EXPECTED, DatasetDirectory
from nopad._data.labels.masks import find_rle_error, to_rle
from roi_inputs import seeds


@pytest.fixture
def dataset(tmp_path):
    return DatasetDirectory(tmp_path)


for_all_formats = pytest.mark.parametrize("format", ["coco", "voc", "yolo"])


@for_all_formats
@pytest.mark.parametrize(
    "write_options", [{}, {"encoding": "utf-8-sig"}, {"newline": "\r\n"}, {"upper": True}], ids=str
)
def test_formats_give_equal_targets(dataset, format, write_options):
    (dataset.labels / "._0.xml").write_bytes(b"\0\5\x16\7")  # macOS AppleDouble metadata
    assert dataset.write(format, **write_options).read_targets() == EXPECTED


def test_coco_and_voc_accept_utf16(dataset):
    assert dataset.write("coco", "utf-16").read_targets() == EXPECTED
    assert dataset.write("voc", "utf-16").read_targets() == EXPECTED


@for_all_formats
def test_labels_refer_to_exif_rotated_image(dataset, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise.
    rotated = Image.open(dataset.images / "1.png").rotate(90, expand=True)
    rotated.save(dataset.images / "1.JPG", exif=exif)
    (dataset.images / "1.png").unlink()
    dataset.document["images"][1]["file_name"] = "1.JPG"
    assert dataset.write(format).read_targets() == EXPECTED


@pytest.mark.parametrize("category_id", [0, 90, "abc"])
def test_coco_accepts_any_integer_or_string_id(dataset, category_id):
    dataset.document["categories"][0]["id"] = category_id
    for image, annotation in zip(
        dataset.document["images"], dataset.document["annotations"], strict=True
    ):
        annotation["category_id"], annotation["image_id"] = category_id, str(image["id"])
    dataset.document["images"].reverse()
    assert dataset.write("coco").read_targets() == EXPECTED
    assert list(dataset.read().categories) == [category_id]


def test_polygon_and_rle_masks_decode_to_equal_pixels(dataset, capsys):
    annotations, expected = dataset.document["annotations"], []
    for image, annotation in zip(dataset.document["images"], annotations, strict=True):
        expected.append(np.zeros((image["height"], image["width"]), np.uint8, "F"))
        expected[-1][8:32, annotation["bbox"][0] :][:, :24] = 1
    annotations[1]["segmentation"].insert(0, [1, 2, 30, 40])  # too few points for a polygon
    rle = coco_mask.encode(expected[2])
    annotations[2]["segmentation"] = rle | {"counts": rle["counts"].decode()}
    run_boundaries = np.flatnonzero(np.diff(expected[3].ravel("F"), prepend=0, append=1))
    annotations[3]["segmentation"] = {
        "size": [40, 147],
        "counts": np.diff(run_boundaries, prepend=0).tolist(),
    }
    for image, pixels in zip(dataset.write("coco").read().images, expected, strict=True):
        rle = to_rle(image.annotations[0].mask, image.size)
        assert np.array_equal(coco_mask.decode(rle), pixels)
    assert (
        "skipped 1 x a polygon of under three points, such as annotation 1"
        in capsys.readouterr().err
    )


@given(seed=seeds, height=st.integers(1, 200), width=st.integers(1, 200), density=st.floats(0, 1))
def test_rle_validation_accepts_pycocotools_and_rejects_truncated(seed, height, width, density):
    pixels = density**8 > np.random.default_rng(seed).random((width, height)).T
    counts = coco_mask.encode(pixels.astype(np.uint8))["counts"].decode()
    size = [height, width]
    assert find_rle_error({"size": size, "counts": counts}, (height, width)) is None
    assert find_rle_error({"size": size, "counts": counts[:-1]}, (height, width))


@pytest.mark.parametrize(
    ("section", "overrides", "message"),
    [
        ("annotations", {"bbox": [0, 0, float("nan"), 5]}, 'annotation 1 (image "1.png")'),
        ("annotations", {"image_id": 99}, "1 x an unknown image_id"),
        ("annotations", {"category_id": [7]}, "1 x an unknown category_id"),
        ("annotations", {"segmentation": [[0, 0, 1e9, 0, 9, 9]]}, "1 x a polygon that is not"),
        ("annotations", {"segmentation": {"size": [40, 129], "counts": [9]}}, "do not add up"),
        ("annotations", {"keypoints": [1, 2, 2]}, "1 x a number of keypoints other than 2"),
        ("images", {"id": 0}, "1 x a repeated or malformed id"),
        ("images", {"file_name": "absent.png"}, "absent.png: no such file"),
        ("images", {"width": 40, "height": 129}, "1.png: 129 x 40, not 40 x 129"),
    ],
)
def test_coco_error_mentions_invalid_entry(dataset, section, overrides, message):
    dataset.document[section][1] |= overrides
    with pytest.raises(ValueError, match=re.escape(message)):
        dataset.write("coco").read()


@pytest.mark.parametrize(
    ("format", "name", "contents", "message"),
    [
        ("voc", "1.xml", b"<annotation><obj", "1 x a file that is not readable XML"),
        ("voc", "9.xml", b"<annotation/>", "1 x labels with no image"),
        ("voc", "1.xml", b"<annotation><object/></annotation>", "1.xml, object 1"),
        ("voc", "1.txt", b"", "has both VOC and YOLO"),
        ("yolo", "1.txt", b"1 22 20 24 24", "not fractions of the image's size, such as 1.txt"),
        (
            "yolo",
            "1.txt",
            b"\n1 0,5 0,5 0,1 0,1",
            "not numbers between spaces, such as 1.txt, line 2",
        ),
        ("yolo", "1.txt", b"2 .5 .5 .1 .1", "1 x an unknown class"),
        ("yolo", "1.txt", b"1 .5 .5 .1 .1 .99", "not a box, a polygon or a pose"),
        ("yolo", "1.txt", b"1 .5 nan .1 .1", "not fractions"),
        ("yolo", "1.txt", "1 .5 .5 .1 .1".encode("utf-16"), "not UTF-8"),
        ("yolo", "data.yaml", b"names: [a, b]", "give different class names"),
    ],
)
def test_voc_and_yolo_error_mentions_invalid_file(dataset, format, name, contents, message):
    (dataset.write(format).labels / name).write_bytes(contents)
    with pytest.raises(ValueError, match=re.escape(message)):
        dataset.read()


def test_reader_reports_all_errors_together(dataset):
    for index in (0, 2):
        file = dataset.images / f"{index}.png"
        file.write_bytes(file.read_bytes()[:-40])
    dataset.document["annotations"][1]["bbox"] = "none"
    with pytest.raises(
        ValueError, match=r"2 x an unreadable image, such as .*0\.png.*\n.*1 x a bbox"
    ):
        dataset.write("coco").read()


def test_reader_reports_unlabeled_images(dataset, capsys):
    (dataset.write("yolo").labels / "1.txt").unlink()
    assert dataset.read_targets()[1] == []
    assert "1 x an image with no label file, used as background" in capsys.readouterr().err
    for file in dataset.labels.iterdir():
        file.unlink()
    (dataset.write("voc").labels / "1.xml").unlink()
    assert len(dataset.read_targets()) == 3
    assert "skipped 1 x an image with no XML file" in capsys.readouterr().err


def test_voc_image_set_selects_images(dataset, tmp_path):
    dataset.write("voc").labels.rename(tmp_path / "Annotations")
    dataset.source = tmp_path / "ImageSets/Main/val.txt"
    dataset.source.parent.mkdir(parents=True)
    dataset.source.write_text("3\r\n1\r\n")
    assert dataset.read_targets() == EXPECTED[1::2]


def test_yolo_reads_polygons_and_poses(dataset, tmp_path):
    (dataset.write("yolo").labels / "classes.txt").unlink()
    (tmp_path / "data.yaml").write_text("names: {1: café}\nkpt_shape: [2, 3]\nflip_idx: [1, 0]")
    (dataset.labels / "0.txt").write_text("1 .1 .2 .5 .2 .5 .8\n1 .5 .5 .5 .5 .5 .25 2 0 0 0")
    labels = dataset.read()
    polygon, pose = labels.images[0].annotations
    assert (polygon.box, polygon.mask) == ((12, 8, 60, 32), [[12, 8, 60, 8, 60, 32]])
    assert torch.tensor(pose.keypoints).tolist() == [60, 10, 2, 0, 0, 0]
    assert (labels.categories, labels.flip_indices) == ({1: "café"}, [1, 0])
