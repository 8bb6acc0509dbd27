"""Reads the frames of a video file."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import torch
from torch import Tensor

from nopad._video.demuxer import Demuxer, open_demuxer
from nopad._video.frame_conversion import FrameConverter
from nopad._video.timeline import FramePosition, Timeline

_DEFAULT_FRAME_RATE = Fraction(25)
_MAX_DECODER_DELAY = 64  # in frames


@dataclass(frozen=True)
class Frame:
    position: FramePosition
    pixels: Tensor  # uint8 [H, W, 3], as a player shows the frame


class VideoReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.error_message, self.frame_rate, self.frame_count = "", _DEFAULT_FRAME_RATE, 0

    def read_frames(self) -> Iterator[Frame]:
        """Yield every decodable frame. Afterwards, `error_message` lists lost or corrupt frames."""
        timeline, last_position = None, None
        try:
            with open_demuxer(self._file) as demuxer:
                self.frame_rate = _to_fraction(demuxer.stream.guessed_rate) or _DEFAULT_FRAME_RATE
                self.frame_count = demuxer.stream.frames
                timeline = Timeline(demuxer, self.frame_rate)
                converter = FrameConverter(demuxer.stream)
                for frame, aspect_ratio in _decode_frames(demuxer, timeline):
                    if position := timeline.add_frame(frame):
                        pixels = converter.convert_to_rgb(frame, aspect_ratio)
                        yield Frame(position, torch.from_numpy(pixels))
                        last_position = position
                truncation_reason = demuxer.describe_truncation(float(1 / self.frame_rate))
                timeline.finish()
        except Exception as error:  # FFmpeg's errors have many types
            truncation_reason = getattr(error, "strerror", None) or str(error)
        if not last_position or not timeline:
            self.error_message = truncation_reason or "the video has no decodable frame"
            return
        messages = []
        if truncation_reason:
            end = f"after frame {last_position.index}, at {last_position.seconds:.2f} s"
            messages.append(f"the video ends {end}: {truncation_reason}")
        if timeline.lost_frames:
            messages.append(f"cannot decode {timeline.lost_frames}")
        if timeline.corrupt_frames:
            messages.append(f"possible corruption in {timeline.corrupt_frames}")
        self.error_message = "; ".join(messages)


def _to_fraction(ratio: av.AVRational) -> Fraction | None:
    """Return None for a ratio that is unset."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def _decode_frames(
    demuxer: Demuxer, timeline: Timeline
) -> Iterator[tuple[av.VideoFrame, Fraction | None]]:
    """Yield each frame with its pixel aspect ratio."""
    stream, decoder = demuxer.stream, demuxer.stream.codec_context
    # The container's ratio overrides the codec's, which may change in the middle of the stream.
    container_ratio = _to_fraction(stream.sample_aspect_ratio)
    is_override = container_ratio not in (None, decoder.sample_aspect_ratio)
    ratio_source = stream if is_override else decoder
    ratios_by_pts: dict[int | None, Fraction | None] = {}  # for the frames still in the decoder
    if demuxer.codec == "h264":
        decoder.thread_count = 1  # with more threads, a partly decoded frame is not marked corrupt
    for packet in chain(demuxer, [None]):
        try:
            frames, has_failed = decoder.decode(packet), False
        except av.FFmpegError:
            frames, has_failed = [], True
        timeline.add_packet(packet, has_failed=has_failed)
        current_ratio = _to_fraction(ratio_source.sample_aspect_ratio)
        if packet:
            ratios_by_pts.setdefault(packet.pts, current_ratio)
        if len(ratios_by_pts) > _MAX_DECODER_DELAY:
            del ratios_by_pts[next(iter(ratios_by_pts))]
        for frame in frames:
            yield frame, ratios_by_pts.pop(frame.pts, current_ratio)
