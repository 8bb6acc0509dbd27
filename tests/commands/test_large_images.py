"""The fast paths for large JPEGs, strided arrays and many files do not change any result."""

from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import nopad
from commands import SAMPLES
from nopad._images.inputs import convert_to_chw

ASTRONAUT = Image.open(SAMPLES / "astronaut.png")
LARGE_IMAGE = ASTRONAUT.resize((1501, 1403))


def encode_jpeg(image=LARGE_IMAGE, **options):
    buffer = BytesIO()
    image.save(buffer, **{"format": "JPEG"} | options)
    return buffer.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def overwrite_middle(data, replacement):
    middle = len(data) // 2
    return data[:middle] + replacement + data[middle + len(replacement) :]


LARGE_JPEGS = {
    "4:2:0": encode_jpeg,
    "4:2:2": lambda: encode_jpeg(subsampling=1),
    "4:4:4": lambda: encode_jpeg(subsampling=0),
    "progressive": lambda: encode_jpeg(progressive=True),
    "stored as RGB": lambda: encode_jpeg(keep_rgb=True),
    "rotated": lambda: encode_jpeg(exif=make_exif(6)),
    "MPO": lambda: encode_jpeg(format="MPO", save_all=True, append_images=[ASTRONAUT]),
    "trailing bytes": lambda: encode_jpeg() + b"trailer",
    "corrupt scan": lambda: overwrite_middle(encode_jpeg(), bytes(64)),
}


@pytest.mark.parametrize("name", LARGE_JPEGS)
def test_large_jpeg_is_decoded_without_pillow_to_the_same_pixels(name, tmp_path, monkeypatch):
    (path := tmp_path / "image.jpg").write_bytes(LARGE_JPEGS[name]())
    expected = np.array(ImageOps.exif_transpose(Image.open(path)))
    monkeypatch.delattr("nopad._images.decoding._convert_to_array")
    np.testing.assert_array_equal(nopad.read_image(path).permute(1, 2, 0), expected)


@pytest.mark.parametrize("comment", [b"", b"\xff\xd9"], ids=["plain", "end marker in the header"])
def test_truncated_large_jpeg_is_rejected(comment, tmp_path):
    data = encode_jpeg(comment=comment)
    (path := tmp_path / "image.jpg").write_bytes(data[: len(data) // 2])
    with pytest.raises(ValueError, match=r"image\.jpg: .*truncated"):
        nopad.read_image(path)


def test_large_jpeg_falls_back_to_pillow_if_imagecodecs_fails(tmp_path, monkeypatch):
    def raise_decoder_error(*_, **__):
        raise imagecodecs.Jpeg8Error("unsupported")

    (path := tmp_path / "image.jpg").write_bytes(encode_jpeg())
    expected = nopad.read_image(path)
    monkeypatch.setattr(imagecodecs, "jpeg8_decode", raise_decoder_error)
    assert torch.equal(nopad.read_image(path), expected)


def test_detector_keeps_the_order_of_small_and_large_inputs(tmp_path):
    (large_path := tmp_path / "large.jpg").write_bytes(encode_jpeg())
    small_paths = [SAMPLES / "astronaut.png", SAMPLES / "camera.png"]
    array = np.array(ImageOps.mirror(LARGE_IMAGE))
    original_array = array.copy()
    inputs = [small_paths[0], large_path, array, *small_paths, ASTRONAUT, large_path]
    detector = nopad.Detector(threads=3, score_threshold=0.01)
    tensors = [torch.from_numpy(array).permute(2, 0, 1) if x is array else x for x in inputs]
    expected = [detector(image)[0] for image in tensors]
    assert all(len(result["boxes"]) > 0 for result in expected)
    torch.testing.assert_close(detector(inputs), expected, rtol=0, atol=0)
    np.testing.assert_array_equal(array, original_array)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, ">u2"])
@pytest.mark.parametrize(
    "index",
    [np.s_[..., 2::-1], np.s_[..., :3], np.s_[::-1, ::2], np.s_[2:, 3:], np.s_[..., 1:2]],
    ids=["BGR", "without alpha", "flipped", "cropped", "one channel"],
)
def test_strided_array_converts_like_its_copy(index, dtype):
    values = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(30, 41, 4))
    view = values.astype(dtype)[index]
    actual, expected = (convert_to_chw(array, 3, "image") for array in (view, view.copy()))
    assert torch.equal(actual, expected)


def test_detector_reports_problems_of_concurrently_decoded_files_in_order(tmp_path):
    pages_path, missing_paths = tmp_path / "pages.tif", [tmp_path / "a.jpg", tmp_path / "b.jpg"]
    ASTRONAUT.save(pages_path, save_all=True, append_images=[ASTRONAUT])
    with (
        pytest.warns(UserWarning, match=r"pages\.tif: only the first of 2 pages"),
        pytest.raises(ValueError, match=r"a\.jpg: no such file"),
    ):
        nopad.Detector(threads=3)([pages_path, *missing_paths])


def test_detect_is_invariant_to_the_number_of_decoder_threads(detect, tmp_path):
    small_image = ASTRONAUT.resize((160, 160))
    data = encode_jpeg(small_image)
    paths = [tmp_path / f"{index:02}.jpg" for index in range(12)]
    for index, path in enumerate(paths):
        valid_data = encode_jpeg(small_image.rotate(index))
        path.write_bytes([valid_data, data[: len(data) // 2], b"not an image"][index % 3])
    expected, actual = (detect("--threads", count, *paths) for count in (1, 4))
    assert ["error" in entry for entry in actual.entries] == [False, True, True] * 4
    assert (actual.entries, actual.stderr) == (expected.entries, expected.stderr)
