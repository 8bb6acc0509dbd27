"""`nopad detect` (Pillow) and `nopad-detect` (libvips) decode each format to the same pixels."""

import json
import struct
import zlib
from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple
from warnings import catch_warnings

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import nopad
from commands import SAMPLES, data_flags, run_app, run_nopad, write_squares
from models import make_small_rcnn
from nopad._images.files import check_image, read_image_chw, read_image_hwc
from nopad._images.inputs import convert_to_chw

ORIENTATION_TAG, X_RESOLUTION_TAG = 274, 282
ASCII, SHORT, LONG = 2, 3, 4  # TIFF field types

RGB = np.array(Image.open(SAMPLES / "astronaut.png").resize((96, 64)))
RGB[0, :2] = [[0], [255]]  # so that the values span the full range
GRAY = RGB[..., 0]
RGBA = np.dstack([RGB, GRAY[::-1]])
RGB_16_BIT, RGB_12_BIT = RGB.astype(np.uint16) * 257, RGB.astype(np.uint16) * 16
BILEVEL = GRAY > 99
ROTATED = np.rot90(RGB)  # EXIF orientation 6 rotates this back to RGB
PALETTE_IMAGE = Image.fromarray(RGB).quantize()
CMYK = np.dstack([255 - RGB, GRAY // 3])
CMYK_AS_RGB = np.asarray(Image.frombytes("CMYK", (96, 64), CMYK.tobytes()).convert("RGB"))
XMP_ATTRIBUTE, XMP_ELEMENT = '<x tiff:Orientation="6"/>', "<tiff:Orientation>6</tiff:Orientation>"
BEST_JPEG_QUALITY = {"quality": 100, "subsampling": 0}


class ImageCase(NamedTuple):
    write: Callable  # write(path) creates the image file
    expected: np.ndarray
    warning: str | None = None  # a substring of the single expected warning


def make_pillow_writer(pixels, mode=None, **options):
    return lambda file: Image.fromarray(pixels).convert(mode).save(file, **options)


def make_tiff_writer(values, **options):
    defaults = {"photometric": "rgb" if values.ndim == 3 else "minisblack"}
    return lambda file: tifffile.imwrite(file, values, **defaults | options)


def make_bytes_writer(contents):
    return lambda file: file.write_bytes(contents)


def make_exif(*tags, byte_order="<"):
    """Return an EXIF block. Each tag is its number, its field type and up to four bytes of data."""
    entries = b"".join(
        struct.pack(byte_order + "HHI4s", tag, field_type, 1, data)
        for tag, field_type, data in tags
    )
    signature = b"II*\0" if byte_order == "<" else b"MM\0*"
    header = signature + struct.pack(byte_order + "IH", 8, len(tags))
    return b"Exif\0\0" + header + entries + bytes(4)


def make_orientation_exif(orientation):
    return make_exif((ORIENTATION_TAG, SHORT, bytes([orientation])))


def make_tiff_orientation_tags(orientation):
    return [(ORIENTATION_TAG, "H", 1, orientation)]


def make_png_text(text, key="XML:com.adobe.xmp"):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text)
    return info


def make_trailing_exif_writer(pixels):
    """Return a writer of a PNG whose EXIF chunk follows the pixel data, as in ImageMagick."""
    png = imagecodecs.png_encode(np.ascontiguousarray(pixels))
    body = b"eXIf" + make_orientation_exif(6).removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    iend_size = 12
    return make_bytes_writer(png[:-iend_size] + chunk + png[-iend_size:])


def apply_orientation(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[ORIENTATION_TAG] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def make_orientation_cases():
    cases = {}
    for orientation in range(1, 9):
        tags, exif = make_tiff_orientation_tags(orientation), make_orientation_exif(orientation)
        writers = {
            "tif": make_tiff_writer(RGB, extratags=tags),
            "png": make_pillow_writer(RGB, exif=exif),
            "webp": make_pillow_writer(RGB, exif=exif, lossless=True),
            "jpg": make_pillow_writer(RGB, exif=exif, **BEST_JPEG_QUALITY),
        }
        for extension, write in writers.items():
            expected = apply_orientation(RGB, orientation)
            cases[f"orientation {orientation}.{extension}"] = ImageCase(write, expected)
    return cases


# Both commands must read these files identically.
COMMON_CASES = {
    "rgb.bmp": ImageCase(make_pillow_writer(RGB), RGB),
    "gray.bmp": ImageCase(make_pillow_writer(GRAY), GRAY),
    "rgb.jfif": ImageCase(make_pillow_writer(RGB, format="JPEG", **BEST_JPEG_QUALITY), RGB),
    "palette.gif": ImageCase(PALETTE_IMAGE.save, np.asarray(PALETTE_IMAGE.convert("RGB"))),
    "palette.tif": ImageCase(PALETTE_IMAGE.save, np.asarray(PALETTE_IMAGE.convert("RGB"))),
    "alpha.png": ImageCase(make_pillow_writer(RGBA), RGB),
    "gray alpha.png": ImageCase(make_pillow_writer(RGBA[..., ::3].copy()), GRAY),
    "bilevel.tif": ImageCase(make_pillow_writer(BILEVEL, compression="group4"), BILEVEL * 255),
    "rotated bilevel.tif": ImageCase(
        make_pillow_writer(np.rot90(BILEVEL), tiffinfo={ORIENTATION_TAG: 6}), BILEVEL * 255
    ),
    "inverted.tif": ImageCase(
        make_tiff_writer(~RGB_16_BIT[..., 0], photometric="miniswhite"), GRAY
    ),
    "cmyk.tif": ImageCase(make_tiff_writer(CMYK, photometric="separated"), CMYK_AS_RGB),
    "cmyk.jpg": ImageCase(make_pillow_writer(RGB, "CMYK", quality=100), RGB),
    "lzw.tif": ImageCase(make_tiff_writer(RGB, compression="lzw", tile=(32, 32)), RGB),
    "planar.tif": ImageCase(
        make_tiff_writer(np.moveaxis(RGB_16_BIT, 2, 0), planarconfig="separate", byteorder=">"), RGB
    ),
    "infrared.tif": ImageCase(
        make_tiff_writer(RGBA, photometric="minisblack", planarconfig="contig"), RGB
    ),
    "16 bits.png": ImageCase(make_bytes_writer(imagecodecs.png_encode(RGB_16_BIT)), RGB),
    "16 bits.pgm": ImageCase(make_pillow_writer(RGB_16_BIT[..., 0]), GRAY),
    "10 bits.pgm": ImageCase(
        make_bytes_writer(b"P5 96 64 1020 " + (GRAY.astype(np.uint16) * 4).astype(">u2").tobytes()),
        GRAY,
    ),
    "int16.tif": ImageCase(make_tiff_writer(RGB.astype(np.int16) * 128), RGB),
    "uint32.tif": ImageCase(make_tiff_writer(GRAY.astype(np.uint32) << 24), GRAY),
    "float.tif": ImageCase(make_tiff_writer(RGB.astype(np.float32) / 255), RGB),
    "mistyped resolution.jpg": ImageCase(
        make_pillow_writer(
            ROTATED,
            exif=make_exif((ORIENTATION_TAG, SHORT, b"\6"), (X_RESOLUTION_TAG, ASCII, b"72")),
            **BEST_JPEG_QUALITY,
        ),
        RGB,
    ),
    "long orientation.png": ImageCase(
        make_pillow_writer(
            ROTATED, exif=make_exif((ORIENTATION_TAG, LONG, b"\0\0\0\6"), byte_order=">")
        ),
        RGB,
    ),
    "ascii orientation.webp": ImageCase(
        make_pillow_writer(ROTATED, lossless=True, exif=make_exif((ORIENTATION_TAG, ASCII, b"6"))),
        RGB,
    ),
    "invalid orientation.png": ImageCase(
        make_pillow_writer(RGB, exif=make_orientation_exif(9)), RGB
    ),
    "truncated exif.png": ImageCase(
        make_pillow_writer(RGB, exif=make_orientation_exif(6)[:19]), RGB
    ),
    "exif and xmp.png": ImageCase(
        make_pillow_writer(
            RGB, exif=make_orientation_exif(1), pnginfo=make_png_text(XMP_ATTRIBUTE)
        ),
        RGB,
    ),
    "bigtiff.tif": ImageCase(
        make_tiff_writer(ROTATED, extratags=make_tiff_orientation_tags(6), bigtiff=True), RGB
    ),
    **make_orientation_cases(),
    "11 bits.tif": ImageCase(
        make_tiff_writer(GRAY.astype(np.uint16) * 8), GRAY, "2040] and are interpreted as 11-bit"
    ),
    "12 bits.png": ImageCase(
        make_bytes_writer(imagecodecs.png_encode(RGB_12_BIT)), RGB, "as 12-bit"
    ),
    "12 bits.ppm": ImageCase(
        make_bytes_writer(b"P6 96 64 65535 " + RGB_12_BIT.astype(">u2").tobytes()), RGB, "as 12-bit"
    ),
    "12 bits.jp2": ImageCase(
        make_bytes_writer(imagecodecs.jpeg2k_encode(RGB_12_BIT, reversible=True)), RGB, "as 12-bit"
    ),
    "int32.tif": ImageCase(
        make_tiff_writer(RGB_16_BIT.astype(np.int32)), RGB, "int32 pixel values span [0, 65535]"
    ),
    "float 255.tif": ImageCase(
        make_tiff_writer(RGB.astype(np.float32)), RGB, "a scale of 0 to 255"
    ),
    "low contrast.tif": ImageCase(
        make_tiff_writer(GRAY.astype(np.uint16) + 0xC000),
        np.full_like(GRAY, 0xC0),
        "fewer than 4 of the 256",
    ),
    "pages.tif": ImageCase(
        make_tiff_writer(np.stack([GRAY, ~GRAY]), photometric="minisblack"),
        GRAY,
        "first of 2 pages",
    ),
    "animation.webp": ImageCase(
        make_pillow_writer(
            RGB, lossless=True, save_all=True, append_images=[Image.fromarray(~RGB)]
        ),
        RGB,
        "first of 2 pages",
    ),
    "6 channels.tif": ImageCase(
        make_tiff_writer(np.dstack([RGB, RGB]), photometric="minisblack", planarconfig="contig"),
        RGB,
        "first 3 of 6 channels",
    ),
}

# Pillow finds the orientation of these files, and libvips 8.14 does not.
HEX_EXIF = f"\nexif\n 32\n{make_orientation_exif(6).hex()}\n"
PILLOW_ONLY_CASES = {
    "xmp.jpg": ImageCase(
        make_pillow_writer(ROTATED, xmp=XMP_ATTRIBUTE.encode(), **BEST_JPEG_QUALITY), RGB
    ),
    "xmp.png": ImageCase(make_pillow_writer(ROTATED, pnginfo=make_png_text(XMP_ELEMENT)), RGB),
    "trailing exif.png": ImageCase(make_trailing_exif_writer(ROTATED), RGB),
    "trailing exif 16 bits.png": ImageCase(make_trailing_exif_writer(np.rot90(RGB_16_BIT)), RGB),
    "hex exif.png": ImageCase(
        make_pillow_writer(ROTATED, pnginfo=make_png_text(HEX_EXIF, "Raw profile type exif")), RGB
    ),
}
CASES = COMMON_CASES | PILLOW_ONLY_CASES

# File name -> (pixel values, a substring of the expected error).
REJECTED_TIFFS = {
    "hounsfield.tif": (
        GRAY.astype(np.int16) * 9 - 1000,
        "int16 pixel values must be non-negative, got the range [-1000,",
    ),
    "elevation.tif": (
        GRAY * np.float32(20),
        "float32 pixel values must be in [0, 1] or [0, 255], got the range [0, 5100]",
    ),
    "nan.tif": (
        np.where(GRAY > 9, GRAY / np.float32(255), np.nan),
        "float32 pixel values contain NaN",
    ),
}

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Corrupt EXIF|Truncated File Read|Metadata Warning)"
)


def write_case_image(directory, name):
    CASES[name].write(directory / name)
    return directory / name


@pytest.mark.parametrize("name", CASES)
def test_image_file_gives_expected_pixels_and_warnings(tmp_path, name):
    _, expected, warning = CASES[name]
    file = write_case_image(tmp_path, name)
    actual, info = read_image_hwc(file).int(), check_image(file, 3)
    assert info.size == actual.shape[:2] == expected.shape[:2]
    tolerance = 4 if file.suffix in (".jpg", ".jfif") else 0
    assert np.abs(actual.numpy() - np.atleast_3d(expected)).max() <= tolerance
    assert len(info.warnings) == (1 if warning else 0)
    assert all(warning in text for text in info.warnings)


@pytest.mark.parametrize("name", CASES)
def test_encoded_bytes_give_same_pixels_as_file(tmp_path, name):
    file = write_case_image(tmp_path, name)
    with catch_warnings(action="ignore"):
        assert torch.equal(
            convert_to_chw(file.read_bytes(), channels=3, name="image"), read_image_chw(file)
        )


@pytest.mark.parametrize(
    "name",
    [
        *PILLOW_ONLY_CASES,
        "mistyped resolution.jpg",
        "long orientation.png",
        "rotated bilevel.tif",
        "exif and xmp.png",
        "orientation 3.tif",
    ],
)
def test_pil_image_gets_same_orientation_as_file(tmp_path, name):
    file = write_case_image(tmp_path, name)
    for image in (Image.open(file), Image.open(file).convert("RGB")):
        assert torch.equal(convert_to_chw(image, channels=3, name="image"), read_image_chw(file))


def test_transposed_pil_image_is_not_rotated_again(tmp_path):
    file = write_case_image(tmp_path, "long orientation.png")
    image = ImageOps.exif_transpose(Image.open(file))
    assert torch.equal(convert_to_chw(image, channels=3, name="image"), read_image_chw(file))


def test_pillow_pixel_limit_applies_to_api_but_not_to_commands(tmp_path, monkeypatch):
    file = write_case_image(tmp_path, "alpha.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert run_nopad("detect", file).returncode == 0
    with pytest.raises(ValueError, match=r"alpha\.png: .* raise PIL\.Image\.MAX_IMAGE_PIXELS"):
        nopad.read_image(file)
    assert Image.MAX_IMAGE_PIXELS == 1000


def save_model(file, channel_count):
    model = make_small_rcnn(stages=(1,), min_size=64, box_score_thresh=0, box_detections_per_img=3)
    model.transform.image_mean = model.transform.image_std = [0.4] * channel_count
    model.backbone.body.conv1 = torch.nn.Conv2d(channel_count, 64, 7, 2, 3, bias=False)
    nopad.save(nopad.from_torchvision(model), file, ["background", "square", "b", "c"])
    return file


def assert_commands_agree(directory, *files):
    """Assert equal JSON entries from both commands, which implies equal pixels. Return them."""
    arguments = ("--model", save_model(directory / "model", channel_count=3), *files)
    run_app("--json", directory / "cpp.json", *arguments)
    run_nopad("detect", "--json", directory / "python.json", *arguments)
    cpp_entries = json.loads((directory / "cpp.json").read_text())
    python_entries = json.loads((directory / "python.json").read_text())
    pairs = zip(cpp_entries, python_entries, strict=True)
    assert [cpp["file"] for cpp, python in pairs if cpp != python] == []
    return cpp_entries


def test_both_commands_give_same_results_warnings_and_errors(tmp_path):
    files = [write_case_image(tmp_path, name) for name in COMMON_CASES]
    for name, (values, _) in REJECTED_TIFFS.items():
        make_tiff_writer(values)(tmp_path / name)
        files.append(tmp_path / name)
    entries = {
        entry["file"].rpartition("/")[2]: entry for entry in assert_commands_agree(tmp_path, *files)
    }
    for name, case in COMMON_CASES.items():
        assert entries[name]["detections"]
        assert len(entries[name].get("warnings", [])) == (1 if case.warning else 0)
    for name, (_, message) in REJECTED_TIFFS.items():
        assert message in entries[name]["error"]


def test_64_bit_tiff_is_read_or_rejected_with_reason(detect, tmp_path):
    for name, values in (("a", GRAY), ("b", GRAY / 255), ("c", GRAY.astype(np.complex64))):
        make_tiff_writer(values)(tmp_path / f"{name}.tif")
    model = save_model(tmp_path / "model", channel_count=3)
    uint8_entry, float64_entry, complex64_entry = detect("--model", model, tmp_path).entries
    assert (
        "64 bits" in float64_entry.get("error", "")
        or float64_entry["detections"] == uint8_entry["detections"]
    )
    assert "pixel values" in complex64_entry["error"]


def test_cpp_command_rejects_uncompressed_ycbcr_tiff(tmp_path):
    make_pillow_writer(RGB, "YCbCr")(tmp_path / "ycbcr.tif")
    result = run_app(tmp_path / "ycbcr.tif")
    assert result.returncode == 1
    assert "cannot read a YCbCr TIFF" in result.stderr


def test_both_commands_agree_on_real_files(real_data, tmp_path):
    directories = [real_data / "formats" / name for name in ("exif", "jpeg", "pngsuite", "webp")]
    assert_commands_agree(tmp_path, *directories)


def test_detect_continues_after_corrupt_files_and_reports_truncated_files(detect, tmp_path):
    rng, truncated_files = np.random.default_rng(0), set()
    for name in ("rgb.bmp", "palette.gif", "lzw.tif", "planar.tif", "16 bits.png", "xmp.jpg"):
        file = write_case_image(tmp_path, name)
        contents = np.fromfile(file, np.uint8)
        contents[: len(contents) // 2].tofile(file)
        truncated_files.add(str(file))
        for index in range(5):
            corrupt = contents.copy()
            corrupt[rng.integers(2, 200, 3)] = rng.integers(256, size=3)
            corrupt.tofile(tmp_path / f"{index}{name}")
    entries = detect("--model", save_model(tmp_path / "model", channel_count=3), tmp_path).entries
    assert len(entries) == 36
    assert truncated_files <= {entry["file"] for entry in entries if "error" in entry}


def test_detect_prints_image_warning_and_succeeds(detect, tmp_path):
    file = write_case_image(tmp_path, "float 255.tif")
    result = detect(file)
    assert result.returncode == 0
    assert result.stderr.startswith(f"{file}: float32 pixel values span [0, 255]")


@given(
    exif_bytes=st.binary(max_size=40), header=st.sampled_from([b"", b"II*\0\x08\0\0\0", b"MM\0*"])
)
def test_image_with_arbitrary_exif_bytes_is_readable(exif_bytes, header):
    buffer = BytesIO()
    Image.new("L", (3, 2)).save(buffer, "PNG", exif=header + exif_bytes)
    assert convert_to_chw(buffer.getvalue(), channels=1, name="image").numel() == 6


@pytest.mark.parametrize(
    ("channel_count", "name", "expected_pixels"),
    [
        (1, "gray.bmp", GRAY),
        (1, "rgb.bmp", np.asarray(Image.fromarray(RGB).convert("L"))),
        (4, "alpha.png", RGBA),
        (4, "infrared.tif", RGBA),
    ],
    ids=["gray", "luma", "alpha", "infrared"],
)
def test_detect_supports_one_or_four_channels(
    detect, tmp_path, channel_count, name, expected_pixels
):
    file = write_case_image(tmp_path, name)
    model = save_model(tmp_path / "model", channel_count)
    (entry,) = detect("--model", model, "--draw", tmp_path, file).entries
    (expected,) = nopad.Detector(model)(
        [torch.tensor(np.atleast_3d(expected_pixels)).permute(2, 0, 1)]
    )
    assert [detection["box"] for detection in entry["detections"]] == expected["boxes"].tolist()
    assert read_image_chw(file.with_suffix(".boxes.jpg")).shape == (3, 64, 96)


def write_channel_pages(path, pixels):
    tifffile.imwrite(path, pixels.transpose(2, 0, 1), photometric="minisblack", metadata=None)


def write_interleaved_channels(path, pixels):
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")


@pytest.mark.parametrize(
    ("write", "expected_channel_order"),
    [
        (write_channel_pages, [0, 1]),
        (write_channel_pages, [2, 1, 0, 3]),
        (write_channel_pages, list(range(10))),
        (write_interleaved_channels, list(range(6))),
    ],
    ids=["2 pages", "4 pages", "10 pages", "6 interleaved"],
)
def test_multispectral_tiff_gives_all_channels(detect, tmp_path, write, expected_channel_order):
    pixels = np.stack(
        [np.roll(GRAY, 9 * index, 1) for index in range(len(expected_channel_order))], 2
    )
    file = tmp_path / "multispectral.tif"
    write(file, pixels)
    expected_pixels = torch.tensor(pixels[..., expected_channel_order]).permute(2, 0, 1)
    assert torch.equal(nopad.read_image(file, len(expected_channel_order)), expected_pixels)
    model = save_model(tmp_path / "model", len(expected_channel_order))
    result = detect("--model", model, "--draw", tmp_path, file)
    (expected,) = nopad.Detector(model)([expected_pixels])
    actual_boxes = [detection["box"] for detection in result.entries[0]["detections"]]
    assert actual_boxes == expected["boxes"].tolist()
    assert "first" not in result.stderr
    assert read_image_chw(file.with_suffix(".boxes.jpg")).shape == (3, 64, 96)


def test_train_and_validate_on_multipage_tiffs(tmp_path):
    document = write_squares(tmp_path, 2)
    for image in document["images"]:
        rgb = np.array(Image.open(tmp_path / image["file_name"]))
        image["file_name"] = image["file_name"].replace("png", "tif")
        write_channel_pages(tmp_path / image["file_name"], np.tile(rgb, 2))
    dataset_flags = data_flags(tmp_path, document)
    model = save_model(tmp_path / "model", channel_count=6)
    result = run_nopad(
        "train", "--weights", model, *dataset_flags, "--epochs", 1, "--output", tmp_path / "run"
    )
    assert result.returncode == 0, result.stderr
    assert nopad.load(tmp_path / "run/best.safetensors").backbone.body.conv1.in_channels == 6
    assert (tmp_path / "run/report.html").exists()


def test_detect_accepts_images_before_and_after_flag(detect):
    samples = [SAMPLES / "rocket.jpg", SAMPLES / "chelsea.png"]
    assert len(detect(samples[0], "--threshold", 0.5, samples[1]).entries) == 2


def test_detect_rejects_image_with_wrong_channel_count(detect, tmp_path):
    for channel_count, message in ((4, "takes 4 channels, but this image has 3"), (2, "takes 2")):
        result = detect(
            "--model", save_model(tmp_path / "model", channel_count), SAMPLES / "rocket.jpg"
        )
        assert (result.returncode, message in result.stderr) == (1, True)


@pytest.mark.parametrize(("channel_count", "mode"), [(1, "L"), (4, "RGBA")])
def test_train_and_evaluate_support_one_or_four_channels(tmp_path, channel_count, mode):
    dataset_flags = data_flags(tmp_path, write_squares(tmp_path, 2))
    for file in tmp_path.glob("*.png"):
        Image.open(file).convert(mode).save(file)
    flags = (
        "--weights",
        save_model(tmp_path / "model", channel_count),
        "--output",
        tmp_path / "run",
    )
    result = run_nopad(
        "train", *dataset_flags, *flags, "--val-annotations", dataset_flags[-1], "--epochs", "1"
    )
    assert "AP50" in result.stdout, result.stderr
    result = run_nopad("evaluate", *dataset_flags, "--model", tmp_path / "run/model.safetensors")
    assert "AP50" in result.stdout, result.stderr


@pytest.mark.parametrize("characters", ["éж", "猫犬", "אב"])
def test_box_labels_render_non_latin_scripts(characters):
    target = {"boxes": torch.tensor([[0.0, 0, 30, 30]])}
    # Characters that the font lacks would all be drawn as the same placeholder.
    drawings = {nopad.draw(torch.zeros(3, 40, 40), target, [name]).tobytes() for name in characters}
    assert len(drawings) == 2
