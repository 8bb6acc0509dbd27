"""Tests the checkpoint format, its upgrade from format version 1, and the checks of --resume.

A checkpoint stores the `TrainConfig` under "settings", the epoch and step under "position", and the
exponential moving average (EMA) of the weights under "average".
"""

import json
import shutil
from dataclasses import fields, replace

import pytest
import torch
from safetensors.torch import load_file

import nopad
from commands import write_squares
from nopad._training.checkpoint import CONFIG_FIELDS, STATE_FIELDS, TrainState, read_checkpoint
from nopad._training.config import TrainConfig
from nopad._training.resume import check_config_unchanged
from training_runs import (
    BOX,
    FIXTURES,
    TINY_YOLO,
    record_run,
    write_dataset,
    write_released_dataset,
)

CHECKPOINT = FIXTURES / "version_2_checkpoint.pt"


def write_fixture_dataset(directory):
    return write_dataset(directory, [f"{index % 2} {BOX}" for index in range(4)], ("nut", "bolt"))


@pytest.fixture
def resume_kwargs(tmp_path):
    """Return the arguments of `nopad.train` that resume from a copy of CHECKPOINT."""
    (output_directory := tmp_path / "run").mkdir()
    shutil.copy(CHECKPOINT, output_directory / "checkpoint.pt")
    return {
        "output": output_directory,
        "resume": True,
        "data": write_fixture_dataset(tmp_path / "data"),
    }


def test_every_field_has_a_stored_key():
    config_names = {field.name for field in fields(TrainConfig)}
    assert set(CONFIG_FIELDS.values()) == config_names - {"has_batch_norm", "has_legacy_defaults"}
    assert set(STATE_FIELDS.values()) == {field.name for field in fields(TrainState)}


def test_format_2_checkpoint_resumes_and_keeps_its_keys(resume_kwargs, capsys):
    expected, output_directory = torch.load(CHECKPOINT), resume_kwargs["output"]
    nopad.train(**resume_kwargs)
    saved_weights = load_file(output_directory / "model.safetensors")
    torch.testing.assert_close(saved_weights, expected["average"]["tensors"], rtol=0, atol=0)
    nopad.train(**resume_kwargs, epochs=2)
    actual = torch.load(output_directory / "checkpoint.pt")
    assert actual.keys() == expected.keys()
    for section in ("settings", "position", "flags"):
        assert actual[section].keys() == expected[section].keys()
    assert {int(state["step"]) for state in actual["optimizer"]["state"].values()} == {2}
    assert actual["average"]["steps"] == 2
    assert "earlier release" not in capsys.readouterr().err


def test_resume_compares_every_stored_setting():
    checkpoint = read_checkpoint(CHECKPOINT)
    check_config_unchanged(checkpoint, checkpoint.config)
    for name in set(CONFIG_FIELDS.values()) - {"epochs", "thread_count"}:
        with pytest.raises(ValueError, match="cannot resume"):
            check_config_unchanged(checkpoint, replace(checkpoint.config, **{name: "changed"}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lr": 0.5}, "--lr was 0.002, and is now 0.5"),
        ({"weight_decay": 0}, "--weight-decay was 0.05"),
        ({"augment": "flip"}, "--augment was"),
        ({"freeze": "neck"}, "--freeze was"),
        ({"ema": False}, "--ema was 0.5, and is now not given"),
        ({"classes": "nut"}, "--classes was"),
        ({"val_fraction": 0}, "--annotations have changed"),
    ],
)
def test_resume_rejects_changed_option(resume_kwargs, overrides, message):
    with pytest.raises(ValueError, match=message):
        nopad.train(**resume_kwargs | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"format_version": 3}, "needs a newer nopad"), ({"settings": {}}, "incomplete")],
)
def test_read_checkpoint_rejects_newer_or_incomplete_file(overrides, message, tmp_path):
    torch.save(torch.load(CHECKPOINT) | overrides, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=message):
        read_checkpoint(tmp_path / "checkpoint.pt")


def test_resumed_format_1_run_keeps_its_validation_images(tmp_path):
    data = write_released_dataset(tmp_path / "data")
    checkpoint_path = FIXTURES / "checkpoint_held_out.pt"
    (output_directory := tmp_path / "run").mkdir()
    shutil.copy(checkpoint_path, output_directory / "checkpoint.pt")
    expected = torch.load(checkpoint_path)["settings"]
    for epochs in (2, 3):  # the second run resumes from the version 2 checkpoint of the first
        flags = ("--output", output_directory, "--resume", "--data", data, "--epochs", epochs)
        record_run(*flags, optimize=False)
        actual = torch.load(output_directory / "checkpoint.pt")["settings"]
        for digest_key in ("validation", "annotations"):
            assert actual[digest_key] == expected[digest_key]
    (data.parent / "labels/0.txt").write_text("")
    with pytest.raises(ValueError, match="cannot resume"):
        nopad.train(output=output_directory, resume=True, epochs=4)


def downgrade_checkpoint(output_directory):
    """Set format_version to 1, so that the checkpoint is upgraded as one from an early release."""
    path = output_directory / "checkpoint.pt"
    torch.save(torch.load(path) | {"format_version": 1}, path)


@pytest.mark.parametrize(
    ("new_class_names", "flags"),
    [(("nut", "bolt", "screw"), ()), (("bolt", "nut"), ("--classes", "nut"))],
)
def test_resumed_format_1_run_keeps_its_classes(new_class_names, flags, tmp_path):
    data, output_directory = write_fixture_dataset(tmp_path / "data"), tmp_path / "run"
    flags = ("--data", data, "--output", output_directory, "--val-fraction", 0, *flags)
    record_run(*flags, "--weights", TINY_YOLO, "--epochs", 1, optimize=False)
    downgrade_checkpoint(output_directory)
    expected = read_checkpoint(output_directory / "checkpoint.pt").config
    # Simulate a newer parser that reads other class names from the same dataset.
    data.write_text(f"train: images\nnames: {list(new_class_names)}")
    for epochs in (2, 3):
        record_run(*flags, "--resume", "--epochs", epochs, optimize=False)
    actual = read_checkpoint(output_directory / "checkpoint.pt").config
    assert (actual.class_names, actual.category_ids) == (
        expected.class_names,
        expected.category_ids,
    )


def test_resumed_format_1_run_with_unpaired_keypoints_still_ignores_flip(tmp_path):
    # The keypoints have no left/right pairing (flip_idx), so they cannot be mirrored.
    label_lines = [f"0 {BOX} 0.3 0.5 2 0.4 0.6 2", "0 0.1 0.1 0.5 0.1 0.5 0.6"]
    data = write_dataset(tmp_path / "data", label_lines, kpt_shape=[2, 3])
    output_directory = tmp_path / "run"
    flags = ("--data", data, "--output", output_directory, "--val-fraction", 0, "--augment", "crop")
    model = FIXTURES / "version_1.safetensors"
    record_run(*flags, "--weights", model, "--epochs", 1, optimize=False)
    downgrade_checkpoint(output_directory)
    for epochs in (2, 3):  # "flip" is a second value of --augment
        run = record_run(*flags, "flip", "--resume", "--epochs", epochs, optimize=False)
        assert "Augmentation: crop\n" in run.stdout


def test_resumed_format_1_run_without_validation_ignores_malformed_val_file(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "train.json").write_text(json.dumps(write_squares(data)))
    flags = ("--data", data, "--output", tmp_path / "run", "--val-fraction", 0)
    record_run(*flags, "--weights", TINY_YOLO, "--epochs", 1, optimize=False)
    downgrade_checkpoint(tmp_path / "run")
    (data / "val.json").write_text("{")
    for epochs in (2, 3):
        record_run(*flags, "--resume", "--epochs", epochs, optimize=False)
