"""Reads image files, and renders and encodes annotated images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, UnidentifiedImageError
from torch import Tensor

from nopad import _C
from nopad._images.decoding import decode_file
from nopad._images.fonts import load_font

_LABEL_MARGIN = 3  # in pixels


class UnreadableImageError(ValueError):
    def __init__(self, file: Path | str, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason


@contextmanager
def wrap_decoding_errors(file: Path | str) -> Iterator[None]:
    """Convert any exception to an `UnreadableImageError` that names `file`."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise UnreadableImageError(file, "not an image in a known format") from error
    except Image.DecompressionBombError as error:
        reason = "the image exceeds Pillow's pixel limit; raise PIL.Image.MAX_IMAGE_PIXELS"
        raise UnreadableImageError(file, reason) from error
    except Exception as error:  # decoders raise nearly every type for a corrupt file
        raise UnreadableImageError(file, str(error) or type(error).__name__) from error


def read_image_hwc(file: Path, channels: int = 3, white: float | None = None) -> Tensor:
    """Return EXIF-oriented uint8 [H, W, channels]. `white` is the value that maps to 255."""
    with wrap_decoding_errors(file):
        return _C.convert_image(decode_file(file, channels).to_raw_image(), channels, white).pixels


def read_image_chw(file: Path, channels: int = 3, white: float | None = None) -> Tensor:
    return read_image_hwc(file, channels, white).permute(2, 0, 1)


class ImageInfo(NamedTuple):
    size: tuple[int, int]  # the height and width after applying the EXIF orientation
    warnings: list[str]
    estimated_white_level: float | None  # set for integers of more than 8 bits


def check_image(file: Path, channels: int, white: float | None = None) -> ImageInfo:
    """Validate `file` and return its metadata. A JPEG is decoded at low resolution, for speed."""
    with wrap_decoding_errors(file):
        decoded = decode_file(file, channels, downscale=True)
        image = _C.convert_image(decoded.to_raw_image(), channels, white)
    height, width = decoded.size
    is_transposed = decoded.orientation > 4  # EXIF orientations 5 to 8 swap height and width
    size = (width, height) if is_transposed else (height, width)
    return ImageInfo(size, image.warnings, image.estimated_white_level)


def draw_box_labels(pixels: Tensor, labels: Sequence[_C.BoxLabel]) -> Image.Image:
    """Return the RGB image `pixels` [H, W, 3] with the text of `labels` on it."""
    image = Image.fromarray(pixels.numpy())
    draw = ImageDraw.Draw(image)
    fonts = [load_font(label.text, label.font_size) for label in labels]
    label_sizes = []
    for label, font in zip(labels, fonts, strict=True):
        _, _, right, bottom = map(int, draw.textbbox((_LABEL_MARGIN, 0), label.text, font))
        label_sizes.append((bottom + _LABEL_MARGIN, right + _LABEL_MARGIN))
    corners = _C.position_box_labels(labels, label_sizes, (image.height, image.width))
    for label, font, (height, width), corner in zip(
        labels, fonts, label_sizes, corners, strict=True
    ):
        if corner:
            x, y = corner
            draw.rectangle((x, y, x + width - 1, y + height - 1), fill=tuple(label.color))
            draw.text((x + _LABEL_MARGIN, y), label.text, "black", font)
    return image


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
