"""Decodes image files to arrays. `_C.convert_image` then converts them to uint8."""

import re
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image

from nopad import _C

if TYPE_CHECKING:
    from tifffile import TiffFrame, TiffPage

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEADER_BYTES = 4096
_JPEG_END_MARKER = b"\xff\xd9"
_MIN_LARGE_JPEG_PIXELS = 1 << 20  # A smaller image does not justify importing imagecodecs.
_PNG_BIT_DEPTH_OFFSET = 24
# The group repeats for width, height and maximum value, so `match[1]` is the maximum value.
_PPM_HEADER = re.compile(rb"P6(?:(?:\s|#[^\r\n]*+)++(\d++)){3}\s")
_NUMPY_COMPATIBLE_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "I", "F", "I;16", "I;16B", "I;16L")


@dataclass
class DecodedImage:
    values: NDArray[np.generic]  # [H, W] or [H, W, C]
    size: tuple[int, ...]  # the height and width in the file, even if `values` is downscaled
    is_cmyk: bool = False
    orientation: int = 1  # the EXIF orientation, from 1 to 8
    page_count: int = 1

    def to_raw_image(self) -> _C.RawImage:
        array = np.atleast_3d(self.values)
        values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        return _C.RawImage(values, self.is_cmyk, self.orientation, self.page_count)


def decode_file(file: Path, channel_count: int, *, downscale: bool = False) -> DecodedImage:
    """Decode `file` for a model with `channel_count` channels.

    With `downscale`, a JPEG is decoded at reduced resolution, which validates it faster.
    """
    if file.is_dir():
        raise ValueError("expected an image, got a directory; pass a list of its files")
    if not file.is_file():
        raise ValueError("no such file")
    with file.open("rb") as stream:
        return _decode_stream(stream, channel_count, downscale)


def decode_bytes(data: bytes, channel_count: int) -> DecodedImage:
    """Decode the contents of an image file."""
    return _decode_stream(BytesIO(data), channel_count, downscale=False)


def decode_pil_image(image: Image.Image) -> DecodedImage:
    # Load the pixels first: a PNG may store EXIF after them, and loading a TIFF reorients it.
    values = _convert_to_array(image)
    return DecodedImage(values, values.shape[:2], image.mode == "CMYK", _read_orientation(image))


def _decode_stream(stream: BinaryIO, channel_count: int, downscale: bool) -> DecodedImage:
    header = stream.read(_HEADER_BYTES)
    stream.seek(0)
    if header.startswith(_TIFF_SIGNATURES) and (decoded := _decode_tiff(stream, channel_count)):
        return decoded
    image = Image.open(stream)
    size: tuple[int, ...] = (image.height, image.width)
    _C.check_image_size(image.height, image.width, len(image.getbands()))
    # The additional images in a phone's JPEG (MPO) are previews and depth maps.
    page_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if downscale:
        image.draft(None, (1, 1))
    if image.format in ("JPEG", "MPO") and not downscale:
        values = _decode_large_jpeg(image, stream)
    else:
        values = _decode_high_bit_depth(image, header, stream)
    if values is None:
        values = _convert_to_array(image)
    if image.format == "TIFF":  # Pillow has applied the orientation
        return DecodedImage(values, values.shape[:2], image.mode == "CMYK", page_count=page_count)
    return DecodedImage(values, size, image.mode == "CMYK", _read_orientation(image), page_count)


def _read_orientation(image: Image.Image) -> int:
    try:
        # The PNG subclass's override would decode a 16-bit image a second time.
        return _parse_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
    except Exception:  # Pillow raises many types for corrupt EXIF, which leaves the pixels usable
        return 1


def _parse_orientation(tag_value: object) -> int:
    """Return the orientation from 1 to 8. Some programs store it as a string."""
    text = str(tag_value)
    return int(text) if re.fullmatch("[1-8]", text) else 1


def _decode_large_jpeg(image: Image.Image, stream: BinaryIO) -> NDArray[np.generic] | None:
    """Decode directly into an array, since copying Pillow's pixels takes as long as decoding them.

    Return None for a file that Pillow should decode or reject. Both use libjpeg-turbo.
    """
    if image.mode != "RGB" or image.height * image.width < _MIN_LARGE_JPEG_PIXELS:
        return None
    scan_offset = stream.tell()  # `Image.open` has read the headers, including any thumbnail
    stream.seek(0)
    data = stream.read()
    if data.rfind(_JPEG_END_MARKER, scan_offset) < 0:  # imagecodecs would pad a truncated file
        return None
    import imagecodecs

    try:
        return np.asarray(imagecodecs.jpeg8_decode(data, outcolorspace="RGB"))
    except imagecodecs.Jpeg8Error:
        return None


def _decode_high_bit_depth(
    image: Image.Image, header: bytes, stream: BinaryIO
) -> NDArray[np.generic] | None:
    """Return the values of an image that Pillow would reduce to 8 bits, and None for any other."""
    stream.seek(0)
    is_16_bit_png = image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] == 16
    if is_16_bit_png or (image.format, image.mode) == ("JPEG2000", "RGB"):
        import imagecodecs  # slow to import, and common images do not need it

        data = stream.read()
        if not is_16_bit_png:
            return np.asarray(imagecodecs.jpeg2k_decode(data))
        if b"eXIf" in data and "exif" not in image.info:
            image.load()  # reads an EXIF chunk that follows the pixels
        return np.asarray(imagecodecs.png_decode(data))
    # No dependency decodes a color PPM at 16 bits.
    match = _PPM_HEADER.match(header)
    if not match or int(match[1]) < 256:
        return None
    raster = np.frombuffer(stream.read(), ">u2", 3 * image.width * image.height, match.end())
    values = raster.reshape(image.height, image.width, 3) * (65535 / int(match[1]))
    return np.asarray(values.round(), np.uint16)


def _convert_to_array(image: Image.Image) -> NDArray[np.generic]:
    if image.mode not in _NUMPY_COMPATIBLE_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    is_16_bit_pgm = (image.format, image.mode) == ("PPM", "I")
    return np.array(image, np.uint16 if is_16_bit_pgm else None)


def _decode_tiff(stream: BinaryIO, channel_count: int) -> DecodedImage | None:
    """Decode with tifffile, which supports the dtypes and channel counts of scientific images.

    Return None for a file that needs Pillow's conversions, such as a palette or bilevel image.
    """
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(stream) as tiff:
        first, page_count = tiff.pages.first, len(tiff.pages)
        size = (first.imagelength, first.imagewidth)
        pages = [tiff.pages[i] for i in _C.get_channel_page_indices(page_count, channel_count)]
        if pages and all(_is_channel_page(page, first) for page in pages):
            page_count = 1
        else:
            pages = [first]
        values_per_pixel = len(pages) * first.imagedepth * first.samplesperpixel
        _C.check_image_size(*size, values_per_pixel * first.bitspersample // 8)
        if max(map(_get_end_offset, pages)) > tiff.filehandle.size:
            raise ValueError("the file is truncated")
        is_cmyk = first.photometric == PHOTOMETRIC.SEPARATED
        is_supported = is_cmyk or first.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        is_unsigned = first.dtype is not None and first.dtype.kind == "u"
        is_inverted = first.photometric == PHOTOMETRIC.MINISWHITE and is_unsigned
        is_premultiplied = (
            first.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,) and first.bitspersample == 8
        )
        if first.bitspersample < 8 or not (is_supported or is_inverted) or is_premultiplied:
            return None
        # A page is [planar channels, depth, H, W, interleaved channels]. Use depth 0.
        arrays = [page.asarray(squeeze=False, maxworkers=1)[:, 0] for page in pages]
        stacked = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        values = np.moveaxis(stacked, 0, 2).reshape(*size, -1)
        orientation = _parse_orientation(first.tags.valueof("Orientation"))
    return DecodedImage(~values if is_inverted else values, size, is_cmyk, orientation, page_count)


def _is_channel_page(page: "TiffPage | TiffFrame", first_page: "TiffPage") -> bool:
    is_same_format = (page.shape, page.dtype) == (first_page.shape, first_page.dtype)
    return is_same_format and page.keyframe is not None and page.keyframe.samplesperpixel == 1


def _get_end_offset(page: "TiffPage | TiffFrame") -> int:
    segments = zip(page.dataoffsets, page.databytecounts, strict=True)
    return max(offset + byte_count for offset, byte_count in segments)
