"""Encodes annotated frames as a video."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image, ImageOps

from nopad import _C
from nopad._video.frame_conversion import BT709, get_default_color_matrix

_TIME_BASE = Fraction(1, 90_000)


class VideoWriter:
    """Writes H.264 in MP4 at the size of the first frame, and keeps each frame's timestamp."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, _C.OutputFile(path)
        self._container: av.container.OutputContainer | None = None
        self._size, self._pts = (0, 0), -1

    def write(self, image: Image.Image, seconds: float, frame_rate: Fraction) -> None:
        with self._wrap_ffmpeg_errors():
            if self._container is None:
                self._size = image.size
                self._container = self._open_container(frame_rate)
            stream = self._container.streams.video[0]
            encoder = stream.codec_context
            if image.size != self._size:
                image = ImageOps.pad(image, self._size)
            frame = av.VideoFrame.from_image(image).reformat(
                encoder.width,
                encoder.height,
                encoder.pix_fmt,
                dst_colorspace="ITU709" if encoder.colorspace == BT709 else "ITU601",
                dst_color_range="MPEG",
            )
            self._pts = max(self._pts + 1, round(seconds / _TIME_BASE))
            frame.pts, frame.time_base = self._pts, _TIME_BASE
            self._container.mux(stream.encode(frame))

    def finish(self) -> None:
        if self._close_container():
            self._file.commit()

    def abort(self) -> Path | None:
        """Finalize the frames written so far as a temporary file, and return its path."""
        temp_path = self._file.keep_temp_file() if self._close_container() else None
        # Desktops choose the player by the file extension.
        return temp_path.rename(f"{temp_path}.mp4") if temp_path else None

    def discard(self) -> None:
        """Remove the temporary file, unless `finish` or `abort` has kept it."""
        with suppress(ValueError):
            self._close_container()
        self._file.discard()

    def _open_container(self, frame_rate: Fraction) -> av.container.OutputContainer:
        descriptor = self._file.temp_file_descriptor()
        name = str(self._path) if descriptor is None else f"/proc/self/fd/{descriptor}"
        container = av.open(name, "w", "mp4")
        encoder = container.add_stream("h264", frame_rate, {"preset": "veryfast"}).codec_context
        # 4:2:0 chroma subsampling needs even dimensions.
        encoder.width, encoder.height = (size + size % 2 for size in self._size)
        encoder.time_base, encoder.pix_fmt = _TIME_BASE, "yuv420p"
        # Some players read the color tag and others infer it from the size, so the two must agree.
        encoder.colorspace = get_default_color_matrix(encoder.width, encoder.height)
        return container

    def _close_container(self) -> bool:
        """Flush the encoder, and return whether a container was open."""
        container, self._container = self._container, None
        if container:
            with self._wrap_ffmpeg_errors(), container:
                container.mux(container.streams[0].encode())
        return container is not None

    @contextmanager
    def _wrap_ffmpeg_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            self.discard()
            raise ValueError(f"{self._path}: {error.strerror}") from error
