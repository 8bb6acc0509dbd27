"""An interrupted detect command resumes with the first unfinished image."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from color_detector import (
    USER_LABEL,
    assert_succeeds,
    call_after_each_image,
    read_class_ids,
    read_tree,
    run_python,
    working_directory,  # noqa: F401
    write_file,
    write_image,
)
from commands import NOPAD_DETECT, run_app
from nopad._cli import detect as detect_command


def send_sigterm_after(monkeypatch, image_count):
    def terminate(finished_count):
        if finished_count == image_count:
            signal.raise_signal(signal.SIGTERM)

    call_after_each_image(monkeypatch, terminate)


def record_decoded_files(monkeypatch):
    """Return a list that receives the name of each file that `nopad detect` decodes.

    Several threads decode, so the order of the names varies.
    """
    file_names, decode_file = [], detect_command.decode_file

    def record_and_decode(path, channel_count):
        file_names.append(path.name)
        return decode_file(path, channel_count)

    monkeypatch.setattr(detect_command, "decode_file", record_and_decode)
    return file_names


@pytest.mark.parametrize(
    "output_flags",
    [
        "--labels out",
        "--crops out",
        "--draw out --json out/results.json",
        "--labels out --crops out/crops --format jsonl --json out/results.jsonl",
        "--labels out --format coco --json out/results.json",
    ],
)
def test_detect_after_interrupt_decodes_only_remaining_images(output_flags, monkeypatch):
    for index in range(5):
        write_image(f"photos/{index}.png", ["red"] * index + ["blue"] * (index % 2))
    arguments = (*output_flags.split(), "photos")
    assert_succeeds(run_python, *arguments)
    expected = read_tree("out")
    shutil.rmtree("out")
    with monkeypatch.context() as patch:
        send_sigterm_after(patch, image_count=3)
        assert run_python("--model", "model", *arguments).returncode == 128 + signal.SIGTERM
    for path in Path("out").glob("*.partial"):
        path.unlink()
    decoded_names = record_decoded_files(monkeypatch)
    assert_succeeds(run_python, *arguments)
    assert sorted(decoded_names) == ["3.png", "4.png"]
    assert read_tree("out") == expected


def test_detect_after_interrupt_reprocesses_image_if_changed_or_output_is_missing(monkeypatch):
    for index in range(4):
        write_image(f"photos/{index}.png", ["red"])
    with monkeypatch.context() as patch:
        send_sigterm_after(patch, image_count=3)
        run_python("--model", "model", "--crops", "out", "photos")
    Path("out/red/0.crop1.jpg").unlink()
    write_image("photos/1.png", ["blue"])
    decoded_names = record_decoded_files(monkeypatch)
    assert_succeeds(run_python, "--crops", "out", "--threshold", 0.6, "photos/2.png")
    assert decoded_names == ["2.png"]
    decoded_names.clear()
    assert_succeeds(run_python, "--crops", "out", "photos")
    assert sorted(decoded_names) == ["0.png", "1.png", "3.png"]


def test_detect_after_sigkill_resumes_and_keeps_corrected_labels():
    for index in range(40):
        write_image(f"photos/{index:02}.png", ["blue"] * 300)
    arguments = ("--labels", "labels", "--json", "results.json", "photos")
    # The unread pipe fills, so the program cannot finish before it is killed.
    with subprocess.Popen(
        [NOPAD_DETECT, "--model", "model", *arguments], stdout=subprocess.PIPE
    ) as process:
        os.read(process.stdout.fileno(), 1)
        process.kill()
    assert not Path("labels/39.txt").exists()
    write_file("labels/00.txt", USER_LABEL)
    assert_succeeds(run_app, *arguments)
    assert Path("labels/00.txt").read_text() == USER_LABEL
    assert [read_class_ids(f"labels/{index:02}.txt") for index in range(1, 40)] == [[2] * 300] * 39
    entries = json.loads(Path("results.json").read_text())
    assert [entry["file"] for entry in entries] == [f"photos/{index:02}.png" for index in range(40)]
