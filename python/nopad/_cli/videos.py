"""Runs `nopad detect` on a video."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from nopad import _C
from nopad._images.files import draw_box_labels
from nopad._utils.outputs import print_line
from nopad._utils.signals import SignalInterrupt, defer_signals

if TYPE_CHECKING:
    from nopad._video.reader import Frame
    from nopad._video.writer import VideoWriter

_DEFAULT_BATCH_PIXELS, _MAX_BATCH_FRAMES = 1 << 22, 16


def process_video(
    detector: _C.Detector,
    options: _C.DetectOptions,
    json_writer: _C.JsonResultWriter,
    file: Path,
    drawing_path: Path | None,
) -> None:
    """Detect objects in each frame of `file`. Raise ValueError if a frame is missing or corrupt."""
    if not find_spec("av"):
        raise ValueError("video needs PyAV: pip install 'nopad[video]'")
    from nopad._video.reader import VideoReader

    reader, metadata = VideoReader(file), _C.ClassMetadata.from_detector(detector)
    threshold = options.get_threshold(detector)
    batch_pixels = options.batch_pixels or _DEFAULT_BATCH_PIXELS
    frame_count = frames_with_detections = 0
    error_message = ""
    try:
        with (
            _open_writer(drawing_path) as writer,
            tqdm(unit="frame", disable=None, leave=False) as bar,
        ):
            for batch in _prefetch_batches(reader.read_frames(), batch_pixels):
                results = detector.detect([frame.pixels for frame in batch])
                for frame, detections in zip(batch, results, strict=True):
                    position, size = frame.position, (frame.pixels.size(0), frame.pixels.size(1))
                    confident = [box for box in detections if box.score >= threshold]
                    frame_count += 1
                    frames_with_detections += bool(confident)
                    warnings = ["this frame may be corrupt"] if position.is_corrupt else []
                    with _defer_interrupts():
                        json_writer.add_frame(
                            file, position.index, position.seconds, size, detections, warnings
                        )
                        if writer:
                            box_labels = _C.draw_detections(frame.pixels, confident, metadata, None)
                            image = draw_box_labels(frame.pixels, box_labels)
                            writer.write(image, position.seconds, reader.frame_rate)
                bar.total = reader.frame_count or None
                bar.update(len(batch))
    except ValueError as error:
        error_message = str(error)
    if frame_count:
        name = os.fsencode(file).decode(errors="replace")
        summary = f"detections in {frames_with_detections} of {frame_count} frames"
        with tqdm.external_write_mode():
            print_line(f"{name} ({size[1]} x {size[0]}): {summary}")
    if error_message or reader.error_message:
        raise ValueError(error_message or reader.error_message)


@contextmanager
def _open_writer(path: Path | None) -> Iterator["VideoWriter | None"]:
    """Yield a writer for `path`. After any exception, the frames written so far are kept."""
    from nopad._video.writer import VideoWriter

    if not path:
        yield None
        return
    writer = VideoWriter(path)
    try:
        yield writer
        with _defer_interrupts():
            writer.finish()
    except BaseException:
        with _defer_interrupts():
            if temp_path := writer.abort():
                print(f"The partial video is in {temp_path}", file=sys.stderr)
        raise
    finally:
        writer.discard()


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Defer signals, since interrupting the encoder would lose a packet that later frames need."""
    with defer_signals() as signals:
        try:
            yield
        finally:
            if signals:  # a signal takes precedence over an exception from the block
                raise SignalInterrupt(signals[0])


def _prefetch_batches(frames: Iterator["Frame"], max_pixels: int) -> Iterator[list["Frame"]]:
    """Yield batches of `frames`, decoding each one while the caller processes the previous one."""

    def read_batch() -> list["Frame"]:
        batch = []
        for frame in frames:
            batch.append(frame)
            height, width, _ = frame.pixels.shape
            if len(batch) == _MAX_BATCH_FRAMES or len(batch) * height * width >= max_pixels:
                break
        return batch

    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(read_batch)
        while batch := next_batch.result():
            next_batch = executor.submit(read_batch)
            yield batch
