"""The `detect` fixture runs each test with `nopad detect` (Python) and `nopad-detect` (C++)."""

import re
import struct
import subprocess
import sys
import zlib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import nopad
from commands import NOPAD_DETECT, SAMPLES, data_flags, run_app, write_squares
from models import assert_same_detections, make_small_rcnn
from nopad import _C, read_image

ASTRONAUT = SAMPLES / "astronaut.png"


def convert_to_tensors(entry):
    """Convert one image's entry in the JSON output to a torchvision-style result."""
    detections = entry["detections"]
    return {
        "boxes": torch.tensor([detection["box"] for detection in detections]).reshape(-1, 4),
        "labels": torch.tensor([detection["label"] for detection in detections]),
        "scores": torch.tensor([detection["score"] for detection in detections]),
    }


def test_detect_matches_python_model(detect):
    files = [
        SAMPLES / f"{name}.png" for name in ("astronaut", "camera", "chelsea", "coffee", "text")
    ]
    with torch.no_grad():
        expected = nopad.load(_C.default_model_path()).eval()(list(map(read_image, files)))
    result = detect(*files)
    assert result.returncode == 0
    assert [entry["file"] for entry in result.entries] == [str(file) for file in files]
    assert (result.entries[2]["width"], result.entries[2]["height"]) == (451, 300)
    assert_same_detections([convert_to_tensors(entry) for entry in result.entries], expected)
    assert "astronaut.png (512 x 512): person 0." in result.stdout


def test_draw_marks_edges_of_detected_box(detect, tmp_path):
    result = detect("--draw", tmp_path, ASTRONAUT, ASTRONAUT)
    x1, y1, _, y2 = map(round, result.entries[0]["detections"][0]["box"])
    for name in ("astronaut.boxes.jpg", "astronaut.boxes-2.jpg"):
        difference = (
            (read_image(tmp_path / name).int() - read_image(ASTRONAUT)).abs().float().mean(0)
        )
        assert difference[y1:y2, x1 : x1 + 2].mean() > 5 * difference.mean()


def test_detect_preserves_special_characters_in_names_and_ids(detect, tmp_path):
    names = ["background", 'a "cat"\n', "café", "<b>&"]
    model = nopad.from_torchvision(make_small_rcnn(stages=(1,), box_score_thresh=0))
    nopad.save(model, tmp_path / "model", names, category_ids=[0, 90, "abc", -3])
    file = tmp_path / 'é "x"[1].PNG'
    file.write_bytes(ASTRONAUT.read_bytes())
    (tmp_path / "._hidden.png").write_bytes(b"")
    flags = ("--model", tmp_path / "model", "--threshold", "0", "--draw", tmp_path / "out")
    (entry,) = detect(*flags, tmp_path).entries
    assert entry["file"] == str(file)
    assert entry["detections"]
    for detection in entry["detections"]:
        assert detection["name"] == names[detection["label"]]
        assert detection["category_id"] == [0, 90, "abc", -3][detection["label"]]


def test_detect_gives_same_results_for_equivalent_encodings(detect, tmp_path):
    gray = Image.open(SAMPLES / "camera.png").crop((0, 0, 400, 512))
    gray.convert("RGB").save(tmp_path / "0.png")
    gray.save(tmp_path / "gray.png")
    gray.convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(tmp_path / "uint16.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise.
    gray.rotate(90, expand=True).save(tmp_path / "rotated.webp", lossless=True, exif=exif)
    reference, *others = (convert_to_tensors(entry) for entry in detect(tmp_path).entries)
    assert_same_detections(others, [reference] * 4)


def make_truncated_png(width, height):
    def make_chunk(type_and_data):
        return (
            struct.pack(">I", len(type_and_data) - 4)
            + type_and_data
            + struct.pack(">I", zlib.crc32(type_and_data))
        )

    # 8 bits per sample, color type 2 (RGB), and default compression, filter and interlacing.
    header = make_chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + make_chunk(b"IDAT" + zlib.compress(b"\0" * 99))
        + make_chunk(b"IEND")
    )


def test_detect_continues_after_unreadable_files(detect, tmp_path):
    jpeg_bytes = (SAMPLES / "rocket.jpg").read_bytes()
    contents = {
        "empty.jpg": b"",
        "truncated.jpg": jpeg_bytes[: len(jpeg_bytes) // 2],
        "text.png": b"not an image",
        "huge.png": make_truncated_png(30000, 30000),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    bad_files = [tmp_path / name for name in (*contents, "absent.jpg")]
    result = detect(*bad_files, ASTRONAUT)
    assert result.returncode == 1
    assert [line.partition(": ")[0] for line in result.stderr.splitlines()] == list(
        map(str, bad_files)
    )
    assert [sorted(entry) for entry in result.entries[:-1]] == [["error", "file"]] * len(bad_files)
    assert "over the limit" in result.entries[3]["error"]
    assert result.entries[-1]["detections"]


def test_detect_invalid_argument_reports_error(detect, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, message in (
        (("--model", ASTRONAUT, ASTRONAUT), "astronaut.png: not a safetensors file"),
        (("--threshold", "2", ASTRONAUT), "threshold must be from 0 to 1"),
        ((tmp_path / "empty",), "empty: the directory contains no images"),
    ):
        result = detect(*arguments)
        assert (result.returncode, result.entries) == (1, None)
        assert message in result.stderr


@pytest.fixture
def mask_keypoint_model_path(tmp_path):
    torchvision_model = make_small_rcnn(
        stages=(1,), heads=("mask", "keypoint"), box_detections_per_img=5
    )
    model = nopad.from_torchvision(torchvision_model)
    model.skeleton = [[0, 1], [1, 4]]
    nopad.save(model, tmp_path / "model.safetensors", category_ids=[0, 10, 20, 30])
    return tmp_path / "model.safetensors"


def test_detect_writes_and_draws_masks_and_keypoints(detect, mask_keypoint_model_path, tmp_path):
    file = SAMPLES / "chelsea.png"
    flags = ("--model", mask_keypoint_model_path, "--threshold", "0.05", "--draw", tmp_path)
    (entry,) = detect(*flags, file).entries
    (expected,) = nopad.Detector(mask_keypoint_model_path)([read_image(file)])
    masks = torch.from_numpy(
        coco_mask.decode([detection["mask"] for detection in entry["detections"]])
    )
    assert torch.equal(masks.permute(2, 0, 1).bool(), expected["masks"][:, 0] > 0.5)
    keypoints = torch.tensor([detection["keypoints"] for detection in entry["detections"]])
    torch.testing.assert_close(keypoints[..., :2], expected["keypoints"][..., :2])
    torch.testing.assert_close(keypoints[..., 2], expected["keypoints_scores"])
    difference = (read_image(tmp_path / "chelsea.boxes.jpg").int() - read_image(file)).abs().sum(0)
    assert difference[masks.any(2).bool()].median() > 3 * difference[~masks.any(2).bool()].median()


def test_coco_results_load_in_pycocotools(detect, mask_keypoint_model_path, tmp_path):
    document = write_squares(tmp_path, 2) | {"info": {}}
    document["images"][1]["id"] = document["annotations"][1]["image_id"] = 55
    annotations_path = data_flags(tmp_path, document)[-1]
    flags = ("--model", mask_keypoint_model_path, tmp_path)
    detections = [
        detection for entry in detect(*flags).entries for detection in entry["detections"]
    ]
    assert {entry["image_id"] for entry in detect("--format", "coco", *flags).entries} == {0, 1}
    entries = detect("--format", "coco", "--annotations", annotations_path, *flags).entries
    results = list(COCO(annotations_path).loadRes(entries).anns.values())
    assert {result["image_id"] for result in results} == {0, 55}
    for result, detection in zip(results, detections, strict=True):
        x1, y1, x2, y2 = detection["box"]
        assert result["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=1e-4)
        assert result["category_id"] == detection["category_id"]
        assert result["segmentation"] == detection["mask"]


def test_detect_is_invariant_to_batch_size_and_thread_count(detect):
    files = [SAMPLES / name for name in ("astronaut.png", "rocket.jpg", "coffee.png")]
    assert detect("--batch-pixels", "1", "--threads", "1", *files).entries == detect(*files).entries


def test_detect_applies_exif_orientation_to_real_files(detect, real_data, tmp_path):
    directories = [real_data / "formats" / name for name in ("exif", "jpeg", "pngsuite", "webp")]
    drawing_directory = tmp_path / "drawings"
    result = detect("--draw", drawing_directory, "--threshold", "1", *directories)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.entries) == 181
    for entry in result.entries:
        file = Path(entry["file"])
        expected = ImageOps.exif_transpose(Image.open(file))
        assert (entry["width"], entry["height"]) == expected.size
        if file.parent.name == "exif":
            drawing = np.asarray(
                Image.open(drawing_directory / f"{file.stem}.boxes.jpg"), dtype=int
            )
            assert np.abs(drawing - np.asarray(expected.convert("RGB"))).mean() < 4


def test_both_commands_have_same_flags_and_version():
    def run_both_commands(flag):
        command = [sys.executable, "-m", "nopad", "detect", flag]
        return run_app(flag).stdout, subprocess.check_output(command, text=True)

    cpp_help, python_help = run_both_commands("--help")
    assert set(re.findall(r"--[a-z-]+", cpp_help)) == set(re.findall(r"--[a-z-]+", python_help))
    assert set(run_both_commands("--version")) == {f"nopad {version('nopad')}\n"}


def test_cpp_command_does_not_link_python():
    lines = subprocess.check_output(["ldd", NOPAD_DETECT], text=True).splitlines()
    libraries = [line.split()[0] for line in lines]
    assert "libnopad.so" in libraries
    assert not [name for name in libraries if "python" in name]


def test_libnopad_exports_no_command_line_symbols():
    library = Path(_C.__file__).with_name("libnopad.so")
    symbols = subprocess.check_output(["nm", "--dynamic", "--demangle", library], text=True)
    assert "nopad::Detector::load" in symbols
    assert "nopad::app::" not in symbols


@pytest.mark.parametrize("precision", ["fast", "int8"])
def test_precision_flag_matches_detector_option(detect, precision):
    image = read_image(ASTRONAUT)
    expected = nopad.Detector(precision=precision)([image])[0]
    actual = convert_to_tensors(detect(ASTRONAUT, "--precision", precision).entries[0])
    torch.testing.assert_close(actual["scores"], expected["scores"], rtol=0, atol=1e-6)
    exact_precision_result = nopad.Detector()([image])[0]
    assert (actual["boxes"][0] - exact_precision_result["boxes"][0]).abs().max() < 1
