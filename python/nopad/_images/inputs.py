"""Converts the image types of the Python API to tensors: files, bytes, PIL images and arrays."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from nopad import _C
from nopad._images.decoding import DecodedImage, decode_bytes, decode_file, decode_pil_image
from nopad._images.files import wrap_decoding_errors

EncodedImage = bytes | bytearray | memoryview | IO[bytes]
ImageLike = str | os.PathLike[str] | EncodedImage | Image.Image | NDArray[np.generic] | Tensor

# These limit the memory of the files that are decoded concurrently.
_MAX_DECODER_THREADS, _MAX_DECODING_FILE_BYTES = 8, 32 << 20


def find_images(folder: str | os.PathLike[str], *, recursive: bool = False) -> list[Path]:
    """Return the images that `nopad detect` reads from a directory, in the same order."""
    if not Path(folder).is_dir():
        raise NotADirectoryError(f"{folder}: no such directory")
    return _C.find_images([Path(folder)], [], recursive)


def read_image(
    path: str | os.PathLike[str], channels: int = 3, white: float | None = None
) -> Tensor:
    """Return uint8 [channels, H, W] with the EXIF orientation applied, as the commands read it.

    For integers of more than 8 bits, `white` is the value that maps to 255 (default: estimated).
    """
    if white is not None and not white >= 1:
        raise ValueError(f"white must be at least 1, got {white}")
    if channels < 1:
        raise ValueError(f"channels must be at least 1, got {channels}")
    image = _read_file(Path(path), channels, white)
    _emit_warnings(image, str(Path(path)))
    return image.pixels.permute(2, 0, 1)


def is_single_image(value: object) -> bool:
    """Return False for a collection. Bytes and file objects are iterable, but are one image."""
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim < 4
    single_types = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image)
    return isinstance(value, single_types) or hasattr(value, "read")


def convert_to_chw(
    image: ImageLike, channels: int, name: str, white: float | None = None
) -> Tensor:
    """Return a tensor unchanged, and convert any other image as `read_image` converts a file.

    `name` identifies the image in errors and warnings.
    """
    if isinstance(image, Tensor):
        return image
    if isinstance(image, str | os.PathLike):
        return read_image(image, channels, white)
    if isinstance(image, Image.Image):
        decoded = decode_pil_image(image)
    elif isinstance(image, np.ndarray):
        _check_array(image, name, max_channels=max(channels, 4))
        decoded = DecodedImage(_make_contiguous(image), image.shape[:2])
    else:
        data = _read_encoded_bytes(image, name)
        with wrap_decoding_errors(name):
            decoded = decode_bytes(data, channels)
    try:
        converted = _C.convert_image(decoded.to_raw_image(), channels, white)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    _emit_warnings(converted, name)
    return converted.pixels.permute(2, 0, 1)


def convert_all_to_chw(
    images: Sequence[ImageLike], channels: int, white: float | None
) -> Iterator[Tensor]:
    """Yield `convert_to_chw` of each image. Files are decoded in groups, one file per thread.

    No thread decodes while the caller runs, since it would stall the caller's OpenMP barriers.
    """
    paths = {i: Path(x) for i, x in enumerate(images) if isinstance(x, str | os.PathLike)}
    group_size = max(min(len(paths), torch.get_num_threads(), _MAX_DECODER_THREADS), 1)
    for start in range(0, len(images), group_size):
        indices = range(start, min(start + group_size, len(images)))
        futures = {}
        files = [index for index in indices if index in paths]
        if len(files) > 1 and _can_decode_together([paths[index] for index in files]):
            with ThreadPoolExecutor(group_size) as pool:
                for index in files:
                    read = partial(_read_file, paths[index], channels, white)
                    futures[index] = pool.submit(_C.call_with_thread_count, 1, read)
        for index in indices:
            if index in futures:
                decoded = futures.pop(index).result()
                _emit_warnings(decoded, str(paths[index]))
                yield decoded.pixels.permute(2, 0, 1)
            else:
                yield convert_to_chw(images[index], channels, f"image {index}", white)


def convert_to_float(image: Tensor) -> Tensor:
    return image / 255 if image.dtype == torch.uint8 else image.float()


def _can_decode_together(files: Sequence[Path]) -> bool:
    try:
        return sum(file.stat().st_size for file in files) <= _MAX_DECODING_FILE_BYTES
    except (OSError, ValueError):
        return False  # `read_image` reports the error, in the order of the inputs.


def _read_file(file: Path, channels: int, white: float | None) -> _C.Uint8Image:
    with wrap_decoding_errors(file):
        return _C.convert_image(decode_file(file, channels).to_raw_image(), channels, white)


def _read_encoded_bytes(image: object, name: str) -> bytes:
    data = image
    if hasattr(image, "read") and not isinstance(image, io.TextIOBase):
        data = image.read()
    if not isinstance(data, bytes | bytearray | memoryview):
        types = "a path, encoded bytes, a binary file, a PIL image, an array or a tensor"
        raise TypeError(f"{name} must be {types}, got {type(image).__name__}")
    return bytes(data)


def _make_contiguous(array: NDArray[np.generic]) -> NDArray[np.generic]:
    """Return a writable array without negative strides, as `torch.from_numpy` requires."""
    if array.ndim == 2 or array.shape[2] > 4 or array[0].flags.c_contiguous:
        return np.require(array, requirements=("C", "W"))
    # For a view such as `frame[..., ::-1]`, NumPy's inner loop would cover only one pixel.
    result = np.empty(array.shape, array.dtype)
    for channel in range(array.shape[2]):
        result[..., channel] = array[..., channel]
    return result


def _check_array(array: NDArray[np.generic], name: str, max_channels: int) -> None:
    if array.dtype.kind not in "uif":
        raise TypeError(f"{name} must be an array of numbers, got {array.dtype}")
    if array.ndim not in (2, 3) or array.size == 0 or np.atleast_3d(array).shape[2] > max_channels:
        shapes = f"[H, W] or [H, W, 1 to {max_channels}]"
        raise ValueError(f"{name} must be an array of {shapes}, got {array.shape}")


def _emit_warnings(image: _C.Uint8Image, name: str) -> None:
    for warning in image.warnings:
        warnings.warn(f"{name}: {warning}", stacklevel=3)
