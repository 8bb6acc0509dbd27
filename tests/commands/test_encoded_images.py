"""Decoding images from in-memory bytes and file objects."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from nopad._images.inputs import convert_to_chw

PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)


def encode_image(image_format, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, image_format, exif=exif, lossless=True)
    return buffer.getvalue()


@pytest.mark.parametrize("input_type", [bytes, bytearray, memoryview, io.BytesIO])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
def test_encoded_bytes_are_decoded_and_oriented(input_type, image_format):
    actual = convert_to_chw(
        input_type(encode_image(image_format, orientation=6)), channels=3, name="image 0"
    )
    expected = torch.from_numpy(np.rot90(PIXELS, -1).copy())
    assert torch.equal(actual.permute(1, 2, 0), expected)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", encode_image("JPEG")[:-200]])
def test_invalid_bytes_error_mentions_image_index(data):
    with pytest.raises(ValueError, match=r"^image 3: "):
        convert_to_chw(data, channels=3, name="image 3")


def test_text_file_object_raises_type_error():
    with pytest.raises(TypeError, match="StringIO"):
        convert_to_chw(io.StringIO("photo.jpg"), channels=3, name="image 0")
