"""Tests that `nopad train` and `nopad.train` accept and validate the same options."""

import argparse
import inspect
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

import nopad
from nopad._training.options import TrainOptions


def test_train_signature_has_every_option_with_default_none():
    parameters = inspect.signature(nopad.train).parameters
    expected_names = {field.name for field in fields(TrainOptions)}
    assert parameters.keys() == expected_names | {"model", "transform"}
    assert [name for name in parameters if parameters[name].default is not None] == ["output"]


def test_flags_and_keywords_give_equal_options():
    TrainOptions.add_flags(parser := argparse.ArgumentParser())
    command_line = (
        "--output run --images a --min-size 40 --ema --precision float16 --lr 1 --save-half"
    )
    keywords = {"output": "run", "images": "a", "min_size": np.int64(40), "ema": True}
    keywords |= {"precision": torch.float16, "lr": 1, "save_half": True}
    expected = TrainOptions(
        output=Path("run"),
        images=[Path("a")],
        min_size=[40],
        ema=0.999,
        precision="float16",
        lr=1.0,
        save_half=True,
    )
    assert TrainOptions.from_keywords(vars(parser.parse_args(command_line.split()))) == expected
    assert TrainOptions.from_keywords(keywords) == expected
    assert "(default: 12)" in parser.format_help()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epochs", 0, "must be positive"),
        ("epochs", 1.5, "must be of type int"),
        ("seed", True, "must be of type int"),
        ("lr", float("nan"), "must be positive"),
        ("ema", 1, "must be between 0 and 1"),
        ("augment", "blur", "must be among"),
        ("device", "tpu", "must be among cpu"),
    ],
)
def test_flag_and_keyword_reject_the_same_value(name, value, message, tmp_path, capsys):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        nopad.train(output=tmp_path, **{name: value})
    TrainOptions.add_flags(parser := argparse.ArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args(["--output", "run", f"--{name}", str(value)])
    assert f"--{name}: {message}" in capsys.readouterr().err
