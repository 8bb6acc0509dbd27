"""Reads the packets of a video from its container, and continues after corrupt data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av

# A larger byte gap between two packets of a corrupt file means that a packet is missing.
_MAX_PACKET_GAP_BYTES = 32
# Containers round their duration, and differ in whether it includes the last frame.
_DURATION_TOLERANCE_SECONDS = 0.25
_MAX_MATROSKA_CLUSTER_SECONDS = 33
# A demuxer that cannot recover fails on every call.
_MAX_CONSECUTIVE_FAILURES = 1000
_DEMUXER_OPTIONS = {
    "protocol_whitelist": "none",
    # Reads an AVI through its index, so that a lost packet does not shift later timestamps.
    "fflags": "+sortdts",
    # Without this, a corrupt packet of a WMV is skipped without a log message.
    "no_resync_search": "1",
}


class Demuxer:
    """Iterates over the packets of the container's main video stream. Times are in seconds."""

    def __init__(self, container: av.container.InputContainer, has_errors: bool) -> None:
        self._container, self._has_errors = container, has_errors
        self.stream: av.VideoStream = container.streams.best("video")
        if not self.stream:
            raise ValueError("the file has no video stream")
        if not self.stream.codec_context:
            raise ValueError("there is no decoder for the video stream")
        self._format: str = container.format.name
        self.codec: str = self.stream.codec_context.codec.canonical_name
        # MPEG-PS/TS has no count of lost packets, and an interlaced frame may span two packets.
        self.is_mpeg = self._format in ("mpeg", "mpegts")
        # AVI stores only the decoding order, from which FFmpeg cannot derive these codecs' PTS.
        self.uses_dts_as_pts = self._format == "avi" and self.codec in ("h264", "hevc")
        self.start_time: float = (container.start_time or 0) / av.time_base
        is_corrupt_matroska = has_errors and "matroska" in self._format
        if is_corrupt_matroska and self.start_time < _MAX_MATROSKA_CLUSTER_SECONDS:
            self.start_time = 0  # FFmpeg reports the time of the first intact cluster
        self._duration: float = (container.duration or 0) / av.time_base
        if self._format == "avi":  # FFmpeg shortens the duration of a truncated AVI
            self._duration = float(self.stream.frames * self.stream.time_base)
        self._end_time, self._last_error = 0.0, ""
        self.has_gap = False  # whether packets may be missing just before the current position

    def __iter__(self) -> Iterator[av.Packet]:
        end_offset = 0
        for packet in self._read_all_streams():
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                end_time = float((timestamp + (packet.duration or 0)) * packet.time_base)
                self._end_time = max(self._end_time, end_time)
            if packet.pos is not None:
                self.has_gap |= self._has_errors and packet.pos > end_offset + _MAX_PACKET_GAP_BYTES
                end_offset = packet.pos + packet.size
            if packet.stream is self.stream and packet.size:
                if self.uses_dts_as_pts:
                    packet.pts = packet.dts
                yield packet
                self.has_gap = False
        self.has_gap |= self._has_errors

    def describe_truncation(self, frame_duration: float) -> str:
        """After the last packet, return why the file is truncated, or "" if it is complete."""
        tolerance = frame_duration + _DURATION_TOLERANCE_SECONDS
        if self._has_errors:
            tolerance = frame_duration / 2
        if self._duration > self._end_time + tolerance:
            return f"the rest of the {self._duration:.2f} s is missing or corrupt"
        return self._last_error

    def _read_all_streams(self) -> Iterator[av.Packet]:
        packets, failure_count = self._container.demux(), 0
        while failure_count < _MAX_CONSECUTIVE_FAILURES:
            try:
                with _capture_error_log() as log:
                    packet = next(packets)
            except (av.FFmpegError, IndexError) as error:
                # PyAV raises IndexError for a stream that appears after the header.
                self._last_error, self._has_errors = getattr(error, "strerror", ""), True
                packets, failure_count = self._container.demux(), failure_count + 1
                continue
            self._has_errors |= any(source == self._format for _, source, _ in log)
            if not packet.size and packet.dts is None:  # PyAV's end-of-file packet
                return
            self._last_error, failure_count = "", 0
            yield packet


@contextmanager
def open_demuxer(file: Path) -> Iterator[Demuxer]:
    # FFmpeg gets a file object, so that it interprets neither the name nor the contents as a URL.
    with file.open("rb") as stream:
        with _capture_error_log() as log:
            container = av.open(stream, options=_DEMUXER_OPTIONS)
        with container:
            yield Demuxer(container, any(source == container.format.name for _, source, _ in log))


@contextmanager
def _capture_error_log() -> Iterator[list[tuple[int, str, str]]]:
    """Collect (level, source, message) records. FFmpeg reports skipped data only in its log."""
    level, skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield log
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)
