"""JSON Lines output, path lists on the standard input, and video input."""

import json
import subprocess

import av
import numpy as np
import pytest
import torch
from PIL import Image

import nopad
from commands import NOPAD, NOPAD_DETECT, SAMPLES, run_app, run_nopad
from nopad._cli import detect as detect_command
from video_fixtures import decode_video, run_detect

SAMPLE_IMAGE = SAMPLES / "astronaut.png"


@pytest.mark.parametrize("program", [(NOPAD_DETECT,), (*NOPAD, "detect")], ids=["C++", "Python"])
def test_detect_reads_stdin_paths_and_writes_json_lines(program, tmp_path):
    path_list = f"\ufeff{SAMPLE_IMAGE}\r\n\r\nabsent é.png\r\n{SAMPLES / 'coffee.png'}".encode()
    command = [*program, "--json", "-", "--format", "jsonl", "-"]
    result = subprocess.run(
        command, input=path_list, cwd=tmp_path, capture_output=True, check=False
    )
    astronaut_entry, error_entry, coffee_entry = map(json.loads, result.stdout.splitlines())
    assert (astronaut_entry["detections"][0]["name"], coffee_entry["width"], result.returncode) == (
        "person",
        600,
        1,
    )
    assert error_entry == {"file": "absent é.png", "error": "no such file"}
    assert b"person" in result.stderr
    assert not list(tmp_path.iterdir())


def test_json_output_path_must_differ_from_stdin_file(tmp_path):
    (file := tmp_path / "list.txt").write_text(str(SAMPLE_IMAGE))
    with file.open() as stream:
        result = subprocess.run(
            [NOPAD_DETECT, "--json", file, "-"], stdin=stream, capture_output=True, check=False
        )
    assert (b"would replace the input" in result.stderr, file.read_text()) == (
        True,
        str(SAMPLE_IMAGE),
    )
    assert "needs --json" in run_app("--format", "jsonl", SAMPLE_IMAGE).stderr


def test_json_dash_writes_list_to_stdout():
    assert json.loads(run_app("--json", "-", SAMPLE_IMAGE).stdout)[0]["height"] == 512


def test_json_lines_are_readable_during_run(tmp_path, monkeypatch):
    file, line_counts = tmp_path / "results.jsonl", []
    monkeypatch.setattr(
        detect_command, "print_line", lambda _: line_counts.append(file.read_text().count("}\n"))
    )
    for _ in range(2):  # the second run replaces the output of the first
        assert (
            run_nopad(
                "detect", "--json", file, "--format", "jsonl", SAMPLE_IMAGE, SAMPLE_IMAGE
            ).returncode
            == 0
        )
    assert line_counts == [1, 2, 1, 2]


def write_test_video(file, frame_count=12, size=(161, 121), rotation=0):
    """Encode an image that moves to the right. `rotation` is stored in a display matrix."""
    sample_image = Image.open(SAMPLE_IMAGE).resize((100, 100))
    with av.open(
        file, "w", options={"movflags": "faststart"} if file.suffix == ".mp4" else {}
    ) as container:
        stream = container.add_stream("h264", 10, {"g": "1"})  # 10 fps, only key frames
        encoder = stream.codec_context
        encoder.width, encoder.height = size[::-1] if rotation else size
        encoder.pix_fmt = "yuv444p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frame_count):
            frame = Image.new("RGB", size, "gray")
            frame.paste(sample_image, (2 * index, 10))
            container.mux(
                stream.encode(av.VideoFrame.from_image(frame.rotate(-rotation, expand=True)))
            )
        container.mux(stream.encode())
    return file


def test_video_frames_are_detected_and_drawn(tmp_path):
    video = write_test_video(tmp_path / "clip.mp4", frame_count=20)
    for _ in range(2):
        result, (leading_image_entry, *entries, trailing_image_entry) = run_detect(
            tmp_path, "--draw", tmp_path, "--threshold", 0.1, SAMPLE_IMAGE, video, SAMPLE_IMAGE
        )
        assert result.returncode == 0, result.stderr
    assert leading_image_entry == trailing_image_entry
    assert "clip.mp4 (161 x 121): detections in 20 of 20 frames" in result.stdout
    assert [(entry["frame"], entry["time"]) for entry in entries] == [
        (frame_index, pytest.approx(frame_index / 10)) for frame_index in range(20)
    ]
    times, frames = zip(*decode_video(video), strict=True)
    for entry, expected in zip(entries, nopad.Detector(score_threshold=0.1)(frames), strict=True):
        torch.testing.assert_close(
            torch.tensor([detection["box"] for detection in entry["detections"]]), expected["boxes"]
        )
    drawn_times, drawn_frames = zip(*decode_video(tmp_path / "clip.boxes.mp4"), strict=True)
    assert drawn_times == pytest.approx(times)
    x1, y1, _, y2 = entries[-1]["detections"][0]["box"]
    left_edge_pixels = drawn_frames[-1][round(y1 + y2) // 2, round(x1) : round(x1) + 3].astype(int)
    assert (left_edge_pixels[:, 1] - left_edge_pixels[:, 0]).max() > 60  # the box outline is green


def test_draw_does_not_overwrite_output_of_different_video_with_same_name(tmp_path):
    for frame_count in (2, 3, 2, 3):
        (directory := tmp_path / str(frame_count)).mkdir(exist_ok=True)
        video = write_test_video(directory / "clip.mp4", frame_count)
        assert run_nopad("detect", "--draw", tmp_path / "out", video).returncode == 0
    frame_counts = {path.name: len(decode_video(path)) for path in (tmp_path / "out").iterdir()}
    assert frame_counts == {"clip.boxes.mp4": 2, "clip.boxes-2.mp4": 3}
    assert run_nopad("detect", tmp_path / "out/clip.boxes.mp4").returncode == 0


def test_rotated_video_gives_boxes_of_unrotated_video(tmp_path):
    reference, rotated = (
        run_detect(tmp_path, write_test_video(tmp_path / f"{rotation}.mp4", 1, rotation=rotation))[
            1
        ][0]
        for rotation in (0, -90)
    )
    assert (rotated["width"], rotated["height"]) == (161, 121)
    assert rotated["detections"][0]["box"] == pytest.approx(
        reference["detections"][0]["box"], abs=5
    )


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi"])
def test_truncated_video_keeps_results_and_reports_last_frame(tmp_path, name):
    video = write_test_video(tmp_path / name, frame_count=30)
    assert run_detect(tmp_path, video)[0].returncode == 0
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    result, (*entries, error_entry, image_entry) = run_detect(
        tmp_path, "--draw", tmp_path / "out", video, SAMPLE_IMAGE
    )
    assert 5 < len(entries) == len(decode_video(tmp_path / "out/clip.boxes.mp4")) < 20
    assert error_entry["error"].startswith(f"the video ends after frame {len(entries) - 1}, at ")
    assert (result.returncode, error_entry["error"] in result.stderr, image_entry["width"]) == (
        1,
        True,
        512,
    )


@pytest.mark.parametrize(
    "contents", [b"", b"not a video", np.random.default_rng(0).bytes(5000)], ids=len
)
def test_invalid_video_reports_error_and_leaves_no_drawing(tmp_path, contents):
    (video := tmp_path / "clip.mp4").write_bytes(contents)
    result, (entry,) = run_detect(tmp_path, "--draw", tmp_path / "out", video)
    assert (result.returncode, f"clip.mp4: {entry['error']}" in result.stderr) == (1, True)
    assert not list((tmp_path / "out").iterdir())


def test_video_is_rejected_by_cpp_command_by_coco_format_and_as_json_path(tmp_path):
    video = write_test_video(tmp_path / "clip.mp4", frame_count=1)
    assert "does not read video; use `nopad detect`" in run_app(video).stderr
    assert "does not support video" in run_nopad("detect", "--format", "coco", video).stderr
    assert "contains a video" in run_nopad("detect", "--json", video, SAMPLE_IMAGE).stderr
