"""Gives each frame the index and the time that it would have if the file were not corrupt."""

import math
from dataclasses import dataclass
from fractions import Fraction

import av

from nopad._video.demuxer import Demuxer

# A longer jump in a corrupt MPEG stream is a wrong timestamp, not a sequence of lost frames.
_MAX_PTS_JUMP_SECONDS = 10
_MAX_PRINTED_RANGES = 20
_CONSTANT_RATE_CODECS = ("mpeg1video", "mpeg2video")
# Other codecs reorder frames, or have packets that yield no frame, such as second fields.
_ONE_FRAME_PER_PACKET_CODECS = ("av1", "vp9")


@dataclass(frozen=True)
class FramePosition:
    index: int
    seconds: float
    is_corrupt: bool  # the frame is corrupt, or may be predicted from a corrupt frame


class FrameRanges:
    """Frame indices that are added in ascending order, and print like "frames 6, 40 to 44"."""

    def __init__(self) -> None:
        self._ranges: list[range] = []

    def __len__(self) -> int:
        return sum(map(len, self._ranges))

    def __str__(self) -> str:
        printed = self._ranges[:_MAX_PRINTED_RANGES]
        items = [f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in printed]
        if omitted_count := len(self) - sum(map(len, printed)):
            items.append(f"and {omitted_count} more")
        return f"{'frame' if len(self) == 1 else 'frames'} {', '.join(items)}"

    def add(self, start: int, stop: int) -> None:
        if self._ranges and self._ranges[-1].stop == start:
            start = self._ranges.pop().start
        if start < stop:
            self._ranges.append(range(start, stop))


class Timeline:
    """Tracks each packet that enters the decoder and each frame that leaves it.

    Many videos have a variable frame rate, so a gap in time counts as lost frames only if it is
    near corruption. Times are in seconds from the start of the video.
    """

    def __init__(self, demuxer: Demuxer, frame_rate: Fraction) -> None:
        self.lost_frames, self.corrupt_frames = FrameRanges(), FrameRanges()
        self._demuxer, self._frame_duration = demuxer, float(1 / frame_rate)
        self._start_time = demuxer.start_time
        self._previous: FramePosition | None = None
        self._next_index = 0
        self._pending: dict[int, bool] = {}  # PTS -> is corrupt, for packets without a frame yet
        self._failed_pts: set[int] = set()  # the pending packets that the decoder rejected
        # The time of the first key frame after the latest corruption, or inf until there is one.
        self._recovery_time = -math.inf
        self._last_valid_time = -math.inf
        self._is_first_packet, self._has_packet_gap = True, False

    def add_packet(self, packet: av.Packet | None, *, has_failed: bool) -> None:
        """Record a packet that was sent to the decoder. None is the end of the file."""
        if self._demuxer.has_gap:
            self._has_packet_gap, self._recovery_time = True, math.inf
        if packet is None:
            return
        starts_without_key_frame = self._is_first_packet and not packet.is_keyframe
        self._is_first_packet = False
        if has_failed or packet.is_corrupt or starts_without_key_frame:
            self._recovery_time = math.inf
        elif packet.is_keyframe and packet.pts is not None and self._recovery_time == math.inf:
            self._recovery_time = self._convert_to_seconds(packet.pts)
        if packet.pts is not None and not packet.is_discard:
            self._pending[packet.pts] = self._recovery_time == math.inf
            if has_failed:
                self._failed_pts.add(packet.pts)

    def add_frame(self, frame: av.VideoFrame) -> FramePosition | None:
        """Return the frame's position, or None to drop a corrupt, out-of-order frame."""
        previous, pts = self._previous, self._get_pts(frame)
        expected_time = previous.seconds + self._frame_duration if previous else 0
        follows_corruption = previous is not None and previous.is_corrupt
        if pts is None:
            return self._append_frame(frame, expected_time, frame.is_corrupt, follows_corruption)

        seconds, was_pending = self._convert_to_seconds(pts), pts in self._pending
        is_corrupt = frame.is_corrupt or self._pending.get(pts, False)
        skipped_count = self._pop_pending(pts)
        is_recovering = expected_time < self._recovery_time + self._frame_duration / 2
        is_near_corruption = is_corrupt or follows_corruption or is_recovering
        goes_backward = previous is not None and round(seconds, 6) <= previous.seconds
        is_timestamp_reset = frame.key_frame and seconds <= self._last_valid_time
        if goes_backward and is_near_corruption and not is_timestamp_reset:
            # With MPEG or a packet gap, the next frame's timestamp gives the lost count instead.
            if not (self._demuxer.is_mpeg or self._has_packet_gap):
                self._add_lost_frames(skipped_count + int(was_pending))
            return None

        jumps_forward = is_near_corruption and seconds > expected_time + _MAX_PTS_JUMP_SECONDS
        if self._demuxer.is_mpeg and (goes_backward or jumps_forward):
            # Timestamps restart in concatenated recordings; rebase them to keep time continuous.
            self._start_time = self._start_time + seconds - expected_time
            return self._append_frame(frame, expected_time, is_corrupt, follows_corruption)
        delay = seconds - expected_time
        lost_count = self._count_lost_frames(delay, skipped_count, is_near_corruption)
        self._add_lost_frames(lost_count)
        return self._append_frame(frame, seconds, is_corrupt, follows_corruption or lost_count > 0)

    def finish(self) -> None:
        """Count the pending packets that should have produced a frame as lost."""
        if self._demuxer.codec in _ONE_FRAME_PER_PACKET_CODECS:
            self._add_lost_frames(len(self._pending))
        else:
            self._add_lost_frames(sum(self._pending.values()))

    def _append_frame(
        self, frame: av.VideoFrame, seconds: float, is_corrupt: bool, follows_corruption: bool
    ) -> FramePosition:
        is_corrupt = is_corrupt or (follows_corruption and not frame.key_frame)
        self._previous = FramePosition(self._next_index, round(seconds, 6), is_corrupt)
        if is_corrupt:
            self.corrupt_frames.add(self._next_index, self._next_index + 1)
        else:
            self._last_valid_time = seconds
        self._next_index += 1
        return self._previous

    def _add_lost_frames(self, count: int) -> None:
        self.lost_frames.add(self._next_index, self._next_index + count)
        self._next_index += count

    def _count_lost_frames(self, delay: float, skipped_count: int, is_near_corruption: bool) -> int:
        """`delay` is the time past the expected PTS; `skipped_count` packets gave no frame."""
        # With 3:2 pulldown, an intact frame may be half a frame duration late.
        count_by_time = max(0, math.floor(delay / self._frame_duration + 0.25))
        codec = self._demuxer.codec
        if self._demuxer.is_mpeg and self._previous:
            has_constant_rate = codec in _CONSTANT_RATE_CODECS and delay < _MAX_PTS_JUMP_SECONDS
            return count_by_time if is_near_corruption or has_constant_rate else 0
        if is_near_corruption:
            return count_by_time if self._has_packet_gap else skipped_count
        return skipped_count if codec in _ONE_FRAME_PER_PACKET_CODECS else 0

    def _convert_to_seconds(self, pts: int) -> float:
        return float(pts * self._demuxer.stream.time_base) - self._start_time

    def _get_pts(self, frame: av.VideoFrame) -> int | None:
        pts: int | None = frame.pts
        if pts is None or not self._demuxer.uses_dts_as_pts:
            return pts
        # Frames leave the decoder in display order, so each takes the earliest unused timestamp.
        earliest = min(self._pending.keys() - self._failed_pts, default=pts)
        is_in_order = frame.key_frame or not self._demuxer.stream.codec_context.has_b_frames
        return max(earliest, pts) if is_in_order else earliest

    def _pop_pending(self, pts: int) -> int:
        """Remove the packets up to `pts`, and return how many earlier ones produced no frame."""
        skipped_count = sum(key < pts for key in self._pending)
        self._pending = {key: value for key, value in self._pending.items() if key > pts}
        self._failed_pts &= self._pending.keys()
        return skipped_count
