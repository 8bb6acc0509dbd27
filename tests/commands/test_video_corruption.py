"""`nopad detect` keeps the intact frames of a corrupt video, and its results after a signal."""

import json
import os
import re
import signal

import av
import numpy as np
import pytest

from commands import run_nopad
from nopad._cli import videos
from video_fixtures import decode_video, encode_video, run_detect

FRAME_COUNT = 20
NOISE = np.random.default_rng(0).integers(0, 20, (FRAME_COUNT, 48, 48, 1), np.uint8)
# The brightness of a frame identifies its index.
FRAMES = [np.repeat(noise + 10 * index, 3, 2) for index, noise in enumerate(NOISE)]
# x264's options for a key frame at exactly every fifth frame.
GOP_OF_5 = {"g": "5", "sc_threshold": "0"}


def zero_packets(video, indices, stream_type="video", kept_fraction=0):
    """Zero the packets at `indices` in display order, except for their first `kept_fraction`."""
    with av.open(video) as container:
        packets = [packet for packet in container.demux(**{stream_type: 0}) if packet.size]
        packets.sort(key=lambda packet: packet.pts)
        byte_ranges = [(packet.pos, packet.size) for packet in packets]
    contents = bytearray(video.read_bytes())
    for offset, size in (byte_ranges[index] for index in indices):
        kept_size = int(size * kept_fraction)
        contents[offset + kept_size : offset + size] = bytes(size - kept_size)
    video.write_bytes(contents)


def parse_frame_indices(prefix, message):
    """Return the indices that `message` lists after `prefix`, as in "frames 6, 40 to 44"."""
    match = re.search(rf"{prefix} frames? ([^;]*)", message)
    if not match:
        return []
    ranges = [text.split(" to ") for text in match[1].split(", ")]
    return [index for bounds in ranges for index in range(int(bounds[0]), int(bounds[-1]) + 1)]


@pytest.mark.parametrize(
    ("name", "codec", "zeroed_indices"),
    [
        ("clip.mp4", "h264", [6]),
        ("clip.mp4", "h264", [0]),
        ("clip.mp4", "h264", [2, 5, 19]),
        ("clip.mov", "mpeg4", [7, 12]),
        ("clip.avi", "mpeg4", [6]),
        ("clip.mkv", "h264", [6]),
        ("clip.mkv", "h264", [0]),
        ("clip.webm", "libvpx", [6]),
        ("clip.flv", "h264", [6]),
        ("clip.ts", "h264", [6]),
    ],
    ids=str,
)
def test_zeroed_packets_affect_only_their_gop_and_are_reported(
    tmp_path, name, codec, zeroed_indices
):
    options = GOP_OF_5 if codec == "h264" else {"g": "5", "sc_threshold": "1000000000"}
    zero_packets(video := encode_video(tmp_path / name, FRAMES, codec, options), zeroed_indices)
    result, (*entries, error_entry) = run_detect(
        tmp_path, "--threshold", 1, "--draw", tmp_path, video
    )
    assert (result.returncode, f"{name}: {error_entry['error']}" in result.stderr) == (1, True)
    decoded_indices = [entry["frame"] for entry in entries]
    lost_indices = parse_frame_indices("cannot decode", error_entry["error"])
    assert sorted(decoded_indices + lost_indices) == list(range(FRAME_COUNT))
    assert [entry["time"] for entry in entries] == pytest.approx(
        [index / 10 for index in decoded_indices]
    )
    corrupt_indices = [entry["frame"] for entry in entries if "warnings" in entry]
    assert corrupt_indices == parse_frame_indices("possible corruption in", error_entry["error"])
    assert set(zeroed_indices) <= {*lost_indices, *corrupt_indices}
    assert {index // 5 for index in lost_indices + corrupt_indices} == {
        index // 5 for index in zeroed_indices
    }
    for index, (_, pixels) in zip(
        decoded_indices, decode_video(tmp_path / "clip.boxes.mp4"), strict=True
    ):
        assert index in corrupt_indices or pixels.mean() == pytest.approx(
            FRAMES[index].mean(), abs=4
        )


def test_partly_decoded_frame_marks_dependent_frames_as_corrupt(tmp_path):
    # No B-frames (bf), and CAVLC entropy coding (coder).
    video = encode_video(
        tmp_path / "clip.mp4", FRAMES, options=GOP_OF_5 | {"bf": "0", "coder": "0"}
    )
    zero_packets(video, [7], kept_fraction=0.5)
    _, (*entries, error_entry) = run_detect(tmp_path, video)
    assert [entry["frame"] for entry in entries if "warnings" in entry] == [7, 8, 9]
    assert (len(entries), error_entry["error"]) == (
        FRAME_COUNT,
        "possible corruption in frames 7 to 9",
    )


def test_lost_wmv_frames_are_reported(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, 64, 64, 3), np.uint8))
    zero_packets(video := encode_video(tmp_path / "clip.wmv", frames, "wmv2", {"g": "1"}), [9])
    _, (*entries, error_entry) = run_detect(tmp_path, video)
    lost_indices = parse_frame_indices("cannot decode", error_entry["error"])
    assert 9 in lost_indices
    assert sorted(lost_indices + [entry["frame"] for entry in entries]) == list(range(FRAME_COUNT))


def test_variable_frame_rate_gaps_are_not_lost_frames(tmp_path):
    times = [0, 1, 2, 7, 8, 9, 10, 15, 16, 30]
    video = encode_video(tmp_path / "clip.mp4", FRAMES[:10], options={"g": "1"}, timestamps=times)
    zero_packets(video, [3])
    _, (*entries, error_entry) = run_detect(tmp_path, video)
    assert [(entry["frame"], round(10 * entry["time"])) for entry in entries] == [
        (index, pts) for index, pts in enumerate(times) if index != 3
    ]
    assert error_entry["error"] == "cannot decode frame 3"


def test_corrupt_audio_loses_no_frame(tmp_path):
    zero_packets(
        video := encode_video(tmp_path / "clip.mp4", FRAMES[:8], has_audio=True), [0, 3], "audio"
    )
    result, entries = run_detect(tmp_path, video)
    assert (result.returncode, [entry["frame"] for entry in entries]) == (0, list(range(8)))


def test_frames_hidden_by_edit_list_are_not_reported(tmp_path):
    video = encode_video(tmp_path / "clip.mp4", FRAMES[:8], timestamps=range(-3, 5))
    result, entries = run_detect(tmp_path, video)
    assert (result.returncode, [entry["frame"] for entry in entries]) == (0, list(range(5)))


def test_avi_with_b_frames_has_ascending_times(tmp_path):
    video = encode_video(tmp_path / "clip.avi", FRAMES[:8], options={"b_strategy": "0"})
    times = [entry["time"] for entry in run_detect(tmp_path, video)[1]]
    assert times == pytest.approx([index / 10 for index in range(8)])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_keeps_partial_video_and_json(tmp_path, monkeypatch, signal_number):
    video, output = encode_video(tmp_path / "clip.mp4", FRAMES), tmp_path / "out"
    output.mkdir()
    existing_bytes = encode_video(output / "clip.boxes.mp4", FRAMES).read_bytes()
    call_numbers, draw_box_labels = iter(range(1, FRAME_COUNT + 1)), videos.draw_box_labels

    def signal_at_seventh_frame(*arguments):
        if next(call_numbers) == 7:
            os.kill(os.getpid(), signal_number)
        return draw_box_labels(*arguments)

    monkeypatch.setattr(videos, "draw_box_labels", signal_at_seventh_frame)
    # A shell starts background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = run_nopad("detect", "--json", tmp_path / "results.json", "--draw", output, video)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    (partial_video,) = output.glob("*.partial.mp4")
    (partial_json,) = tmp_path.glob("*.partial")
    assert (result.returncode, str(partial_video) in result.stderr) == (128 + signal_number, True)
    assert [pixels.mean() for _, pixels in decode_video(partial_video)] == pytest.approx(
        range(10, 80, 10), abs=4
    )
    assert len(json.loads(partial_json.read_text())) == 7
    assert (output / "clip.boxes.mp4").read_bytes() == existing_bytes
