"""Tests that a seeded run is bitwise reproducible, also after an interrupt and --resume."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import nopad
from commands import NOPAD, data_flags, run_nopad, write_squares
from models import make_small_rcnn
from nopad._training.trainer import Trainer
from threads import run_with_threads


@pytest.fixture
def train_args(tmp_path):
    source_model = make_small_rcnn(
        norm=torch.nn.BatchNorm2d, stages=(1,), heads=("mask", "keypoint")
    )
    nopad.save(nopad.from_torchvision(source_model), tmp_path / "start.safetensors")
    return (
        *("train", *data_flags(tmp_path, write_squares(tmp_path, 3))),
        *("--val-annotations", tmp_path / "labels.json", "--checkpoint-minutes", "0"),
        *("--weights", tmp_path / "start.safetensors", "--min-size", "40", "50"),
        *("--epochs", "2", "--batch-size", "2"),
    )


def train_and_load(train_args, directory, *extra_flags):
    """Train, and return the state dicts of the final model and the best model."""
    result = run_nopad(*train_args, "--output", directory, *extra_flags)
    assert result.returncode == 0, result.stderr
    return [load_file(directory / f"{name}.safetensors") for name in ("model", "best")]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_seed_determines_weights(train_args, tmp_path):
    baseline = train_and_load(train_args, tmp_path / "first")
    assert_same_bits(train_and_load(train_args, tmp_path / "again", "--workers", "2"), baseline)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_bits(train_and_load(train_args, tmp_path / "other", "--seed", "1"), baseline)


def test_resume_after_interrupt_in_any_save_gives_equal_weights(train_args, tmp_path, monkeypatch):
    fsync_calls = []

    def interrupt_at_fsync(fsync_index):
        def fsync(_):
            fsync_calls.append(len(fsync_calls))
            if fsync_calls[-1] == fsync_index:
                raise KeyboardInterrupt

        fsync_calls.clear()
        monkeypatch.setattr(os, "fsync", fsync)

    interrupt_at_fsync(None)
    expected = train_and_load(train_args, tmp_path / "uninterrupted")
    assert len(fsync_calls) >= 7
    for index in fsync_calls.copy():
        interrupt_at_fsync(index)
        assert run_nopad(*train_args, "--output", tmp_path / f"run{index}").returncode == 130
        assert_same_bits(train_and_load(train_args, tmp_path / f"run{index}", "--resume"), expected)


KILL_WHILE_SAVING_SCRIPT = """
import itertools, os, signal
from nopad._cli.main import main
def fsync(file, count=itertools.count()):
    if next(count) == 3:
        os.ftruncate(file, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
main()
"""


def test_resume_after_kill_during_write_gives_equal_weights(train_args, tmp_path):
    command = [
        sys.executable,
        "-c",
        KILL_WHILE_SAVING_SCRIPT,
        *train_args,
        "--output",
        tmp_path / "run",
    ]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("run/checkpoint.pt.*.partial"))
    assert_same_bits(
        train_and_load(train_args, tmp_path / "run", "--resume"),
        train_and_load(train_args, tmp_path / "uninterrupted"),
    )
    assert not list(tmp_path.glob("run/*.partial"))


def test_non_finite_loss_keeps_checkpoint(train_args, tmp_path, monkeypatch):
    expected = train_and_load(train_args, tmp_path / "uninterrupted")
    forward, step_losses = Trainer._forward, []

    def return_nan_in_third_step(*arguments):
        step_losses.append(losses := forward(*arguments))
        return {
            name: loss * torch.nan if len(step_losses) == 3 else loss
            for name, loss in losses.items()
        }

    monkeypatch.setattr(Trainer, "_forward", return_nan_in_third_step)
    result = run_nopad(*train_args, "--output", tmp_path / "run")
    assert result.returncode == 1
    assert f"the loss is not finite on {tmp_path}" in result.stderr
    assert result.stderr.splitlines()[-1].count(".png") == 2
    assert_same_bits(train_and_load(train_args, tmp_path / "run", "--resume"), expected)


def test_train_rejects_existing_output_and_resume_with_changed_inputs(train_args, tmp_path):
    train_and_load(train_args, run_directory := tmp_path / "run")
    assert "pass --resume" in run_nopad(*train_args, "--output", run_directory).stderr
    resume_args = (*train_args, "--output", run_directory, "--resume")
    assert "--batch-size was 2" in run_nopad(*resume_args, "--batch-size", "3").stderr
    assert "epoch 3/3" in run_nopad(*resume_args, "--epochs", "3").stdout
    data_flags(tmp_path, write_squares(tmp_path, 2))
    assert "the boxes of --annotations have changed" in run_nopad(*resume_args).stderr
    (run_directory / "checkpoint.pt").write_bytes(
        (run_directory / "checkpoint.pt").read_bytes()[:9999]
    )
    assert "checkpoint.pt: truncated, corrupt" in run_nopad(*resume_args).stderr


def test_train_rejects_output_with_model_but_no_checkpoint(train_args, tmp_path):
    train_and_load(train_args, run_directory := tmp_path / "run")
    for name in ("checkpoint.pt", "model.safetensors"):
        (run_directory / name).unlink()
        original_bytes = (run_directory / "best.safetensors").read_bytes()
        for extra_flags in ((), ("--resume",)):
            assert (
                "but no checkpoint.pt"
                in run_nopad(*train_args, "--output", run_directory, *extra_flags).stderr
            )
        assert (run_directory / "best.safetensors").read_bytes() == original_bytes


def test_resume_detects_flipped_bit_in_checkpoint(train_args, tmp_path):
    train_and_load(train_args, run_directory := tmp_path / "run")
    contents = bytearray((run_directory / "checkpoint.pt").read_bytes())
    contents[len(contents) // 2] ^= 1
    (run_directory / "checkpoint.pt").write_bytes(contents)
    assert (
        "truncated, corrupt" in run_nopad(*train_args, "--output", run_directory, "--resume").stderr
    )


def test_resume_rejects_each_changed_setting(train_args, tmp_path):
    train_and_load(train_args, run_directory := tmp_path / "run")
    resume_args = (*train_args, "--output", run_directory, "--resume")
    initial_weights, other_annotations = tmp_path / "start.safetensors", tmp_path / "other.json"
    other_annotations.write_text(json.dumps(write_squares(tmp_path, 2)))
    for changed_flags, message in (
        (("--arch", "maskrcnn_resnet18_small"), "--arch was not given"),
        (("--weights", "none"), f"--weights was {initial_weights}"),
        (("--weights", run_directory / "best.safetensors"), f"--weights was {initial_weights}"),
        (("--val-annotations", other_annotations), "the validation set of --val-annotations"),
        (("--detections-per-image", "7"), "--detections-per-image was 25"),
        (("--epochs", "1"), "epoch 2 was reached"),
    ):
        assert message in run_nopad(*resume_args, *changed_flags).stderr
    moved_weights = shutil.move(initial_weights, tmp_path / "moved.safetensors")
    assert (
        run_nopad(*resume_args).returncode
        == run_nopad(*resume_args, "--weights", moved_weights).returncode
        == 0
    )
    document = write_squares(tmp_path, 3)
    document["annotations"][0]["segmentation"][0][0] += 1
    data_flags(tmp_path, document)
    assert "masks or keypoints of --annotations have changed" in run_nopad(*resume_args).stderr


def test_resume_warns_of_changed_thread_count(train_args, tmp_path):
    run_with_threads(1, lambda: train_and_load(train_args, tmp_path / "run"))
    result = run_with_threads(
        2, lambda: run_nopad(*train_args, "--output", tmp_path / "run", "--resume")
    )
    assert (result.returncode, "had 1 threads and now has 2" in result.stderr) == (0, True)


def test_output_directory_lock_rejects_second_run(train_args, tmp_path, monkeypatch):
    step, errors = Trainer.step, []

    def start_second_run(*arguments):
        for extra_flags in ((), ("--resume",)):
            errors.append(run_nopad(*train_args, "--output", tmp_path / "run", *extra_flags).stderr)
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", start_second_run)
    train_and_load(train_args, tmp_path / "run")
    assert all("is in use by another run" in text for text in errors)
    assert len(errors) == 8


SIGNAL_PROCESS_GROUP_SCRIPT = """
import os, sys
from nopad._cli.main import main
from nopad._training.trainer import Trainer
def step(*arguments, original=Trainer.step):
    os.killpg(0, int(sys.argv[1]))
    return original(*arguments)
Trainer.step = step
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_after_current_step(train_args, tmp_path, signal_number):
    extra_flags = ("--output", tmp_path / "run", "--checkpoint-minutes", "99", "--workers", "1")
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            SIGNAL_PROCESS_GROUP_SCRIPT,
            str(int(signal_number)),
            *train_args,
            *extra_flags,
        ],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 128 + signal_number, result.stderr
    assert result.stderr.endswith("checkpoint.pt, repeat the command with --resume.\n")
    assert torch.load(tmp_path / "run/checkpoint.pt")["position"]["steps_taken"] == 1
    assert_same_bits(
        train_and_load(train_args, tmp_path / "run", "--resume"),
        train_and_load(train_args, tmp_path / "uninterrupted"),
    )


@pytest.mark.parametrize("max_file_bytes", [100, 100_000], ids=["tensorboard", "checkpoint"])
def test_write_failure_prints_one_error_line(train_args, tmp_path, max_file_bytes):
    result = subprocess.run(
        [*NOPAD, *train_args, "--output", tmp_path / "run"],
        preexec_fn=lambda: resource.setrlimit(
            resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)
        ),
        capture_output=True,
        text=True,
        check=False,
    )
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Warning"))
    assert (result.returncode, "File too large" in line, "/run/" in line) == (1, True, True)
    assert not list(tmp_path.glob("run/*.partial"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_error_is_reported_without_traceback(train_args, tmp_path, monkeypatch):
    def remove_images(*_):
        for file in tmp_path.glob("*.png"):
            file.unlink()

    monkeypatch.setattr("nopad._training.artifacts.RunArtifacts.write_samples", remove_images)
    result = run_nopad(*train_args, "--output", tmp_path / "run", "--workers", "1")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"nopad: {tmp_path}")
    assert "Traceback" not in result.stderr
