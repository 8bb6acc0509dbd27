"""Converts a decoded frame to the RGB image that a player shows."""

import math
import struct
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nopad import _C

# The codes of color matrices, transfer functions and primaries are those of ITU-T H.273.
BT709, _UNSPECIFIED, _BT601, _BT2020 = 1, 2, 6, 9
_SUPPORTED_MATRICES = (BT709, 4, 5, _BT601, 7, _BT2020)  # 4: FCC, 5: BT.470 BG, 7: SMPTE 240M
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_HDR_PRIMARIES = (BT709, _BT2020, 11, 12)  # 11: DCI-P3, 12: Display P3
# A pixel aspect ratio outside [1/8, 8] is treated as invalid metadata.
_MAX_ASPECT_RATIO = 8


def get_default_color_matrix(width: int, height: int) -> int:
    """Return the matrix that players assume for a video without color metadata."""
    return BT709 if width >= 1280 or height > 576 else _BT601


@dataclass(frozen=True)
class _FilterConfig:
    input_size: tuple[int, int]  # width, height
    pixel_format: str
    crop: tuple[int, int, int, int]  # width, height, left, top
    output_width: int
    is_hdr: bool


class FrameConverter:
    def __init__(self, stream: av.VideoStream) -> None:
        # The container's top, bottom, left and right crop. The decoder applies the codec's crop.
        side_data = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        self._crop_margins: tuple[int, ...] = struct.unpack("<4I", side_data)
        self._config: _FilterConfig | None = None
        self._graph = av.filter.Graph()
        self._display_matrix = [1, 0, 0, 0, 1, 0, 0, 0, 1]  # updated from frame side data
        self._reformatter = av.video.reformatter.VideoReformatter()

    def convert_to_rgb(
        self, frame: av.VideoFrame, aspect_ratio: Fraction | None
    ) -> NDArray[np.uint8]:
        """Return [H, W, 3] after cropping, scaling to square pixels and the display matrix."""
        if not aspect_ratio or not 1 / _MAX_ASPECT_RATIO <= aspect_ratio <= _MAX_ASPECT_RATIO:
            aspect_ratio = Fraction(1)
        top, bottom, left, right = self._crop_margins
        width, height = frame.width - left - right, frame.height - top - bottom
        if width < 1 or height < 1:
            raise ValueError(
                f"the container crops {left + right} columns and {top + bottom} rows from a frame "
                f"of {frame.width} x {frame.height} pixels"
            )
        output_width = max(1, round(width * aspect_ratio))
        _C.check_image_size(frame.height, max(frame.width, output_width), 3)
        is_hdr = frame.color_trc in _HDR_TRANSFERS
        _normalize_color_metadata(frame, is_hdr)
        size, crop = (frame.width, frame.height), (width, height, left, top)
        config = _FilterConfig(size, frame.format.name, crop, output_width, is_hdr)
        if config != self._config:
            self._config, self._graph = config, _build_filter_graph(config)
        self._graph.vpush(frame)
        rgb = self._graph.vpull()
        # Accessing `side_data` creates a reference cycle that retains the frame, so use a 2x2 copy.
        thumbnail = self._reformatter.reformat(rgb, 2, 2, interpolation="POINT", threads=1)
        if (matrix := thumbnail.side_data.get("DISPLAYMATRIX")) is not None:
            self._display_matrix = np.frombuffer(matrix, np.int32).tolist()
        return np.ascontiguousarray(_apply_display_matrix(rgb.to_ndarray(), self._display_matrix))


def _normalize_color_metadata(frame: av.VideoFrame, is_hdr: bool) -> None:
    """Replace color tags that are missing, or that FFmpeg's scaler would reject."""
    if frame.colorspace not in _SUPPORTED_MATRICES and not frame.format.is_rgb:
        frame.colorspace = get_default_color_matrix(frame.width, frame.height)
    if not is_hdr:
        frame.color_trc = frame.color_primaries = _UNSPECIFIED
    elif frame.color_primaries not in _HDR_PRIMARIES:
        frame.color_primaries = _BT2020


def _build_filter_graph(config: _FilterConfig) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    width, height, left, top = config.crop
    scale_options = f"{config.output_width}:{height}:flags=bilinear"
    if config.is_hdr:
        scale_options += ":out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
    graph.link_nodes(
        graph.add_buffer(None, *config.input_size, config.pixel_format, time_base=Fraction(1)),
        graph.add("crop", f"{width}:{height}:{left}:{top}:exact=1"),
        graph.add("scale", scale_options),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def _apply_display_matrix(pixels: NDArray[np.uint8], matrix: list[int]) -> NDArray[np.uint8]:
    """Flip and rotate by `matrix`, which maps (x, y) to (ax + cy, bx + dy).

    FFmpeg has already folded the scale of the matrix into the pixel aspect ratio.
    """
    a, b, _, c, d, *_ = matrix
    determinant = a * d - b * c
    if determinant == 0:
        return pixels
    if determinant < 0:
        pixels, a, b = pixels[:, ::-1], -a, -b
    angle = round(math.degrees(math.atan2(-b, a)))
    if angle == 0:
        return pixels
    return np.array(Image.fromarray(pixels).rotate(angle, Image.Resampling.BILINEAR, expand=True))
