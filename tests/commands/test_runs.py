"""Tests `nopad.train`, and the files that a run writes."""

import csv
import json
import signal
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torchvision.models.detection import roi_heads

import nopad
from commands import data_flags, run_nopad, write_squares
from models import make_small_rcnn
from nopad import _C
from nopad._evaluation.metrics import Evaluation
from nopad._training import loader, run
from nopad._training.batches import plan_epoch
from nopad._training.config import TrainConfig
from nopad._training.trainer import Trainer


@pytest.fixture
def train_kwargs(tmp_path):
    (data := tmp_path / "data").mkdir()
    data_flags(data, write_squares(data))
    nopad.save(nopad.from_torchvision(make_small_rcnn(stages=(1,))), tmp_path / "start")
    return {
        "data": data,
        "weights": tmp_path / "start",
        "min_size": 40,
        "epochs": 1,
        "output": tmp_path / "run",
    }


def read_epoch_rows(directory):
    with (directory / "epochs.csv").open(newline="") as path:
        return list(csv.DictReader(path))


def test_resume_uses_recorded_flags(train_kwargs, tmp_path, monkeypatch):
    train_kwargs |= {
        "val_fraction": 0.25,
        "ema": 0.9,
        "epochs": 2,
        "batch_size": 2,
        "augment": ["flip"],
        "seed": 3,
    }
    nopad.train(**train_kwargs | {"output": tmp_path / "uninterrupted"})
    step, step_indices = Trainer.step, iter(range(99))

    def interrupt_fourth_step(*arguments):
        if next(step_indices) == 3:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", interrupt_fourth_step)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        nopad.train(**train_kwargs | {"data": "data"})
    monkeypatch.chdir(tmp_path / "run")
    result = run_nopad("train", "--output", ".", "--resume")
    assert "epoch 2/2" in result.stdout, result.stderr
    for name in ("model.safetensors", "best.safetensors"):
        torch.testing.assert_close(
            *(load_file(tmp_path / run_name / name) for run_name in ("run", "uninterrupted")),
            rtol=0,
            atol=0,
        )
    assert [
        (row["epoch"], row["steps"], "AP50" in row) for row in read_epoch_rows(tmp_path / "run")
    ] == [("1", "2", True), ("2", "4", True)]
    saved_settings = yaml.safe_load((tmp_path / "run/settings.yaml").read_text())
    assert (saved_settings["ema"], saved_settings["data"], saved_settings["classes"]) == (
        0.9,
        str(tmp_path / "data"),
        ["square"],
    )
    assert "On 1 images" in (tmp_path / "run/report.html").read_text()

    moved_data = (tmp_path / "data").rename(tmp_path / "moved")
    assert (
        "epoch 3/3"
        in run_nopad(
            "train", "--output", ".", "--resume", "--epochs", 3, "--data", moved_data
        ).stdout
    )
    assert "--ema was 0.9" in run_nopad("train", "--output", ".", "--resume", "--ema").stderr
    assert "pass all flags again" in run_nopad("train", "--output", "other", "--resume").stderr


def test_ema_model_is_saved_and_checkpoint_keeps_unaveraged_weights(train_kwargs, monkeypatch):
    step, key, weight_history = Trainer.step, "rpn.head.cls_logits.weight", []

    def record_weights(trainer, *arguments):
        weight_history[:] = weight_history or [trainer.model.get_parameter(key).detach().clone()]
        losses = step(trainer, *arguments)
        weight_history.append(trainer.model.get_parameter(key).detach().clone())
        return losses

    monkeypatch.setattr(Trainer, "step", record_weights)
    path = nopad.train(**train_kwargs, val_fraction=0, ema=0.2, batch_size=1, lr=0.01)
    expected = weight_history[0]
    for decay, weight in zip((1 / 10, 2 / 11, 0.2, 0.2), weight_history[1:], strict=True):
        expected = decay * expected + (1 - decay) * weight
    torch.testing.assert_close(load_file(path)[key], expected)
    assert torch.equal(
        torch.load(path.with_name("checkpoint.pt"))["model"]["tensors"][key], weight_history[-1]
    )
    assert not torch.allclose(expected, weight_history[-1])


def test_early_stopping_ends_run_after_patience_epochs(train_kwargs, monkeypatch):
    ap_values = iter([0.1, 0.3, 0.2, 0.3, 0.4, 0.1, 0.1, 0.1])
    monkeypatch.setattr(
        run, "evaluate_detector", lambda _, labels, __: Evaluation(labels, {"AP": next(ap_values)})
    )
    train_kwargs |= {"epochs": 20, "patience": 2}
    with pytest.raises(ValueError, match="--patience needs images to validate on"):
        nopad.train(**train_kwargs, val_fraction=0)
    assert nopad.train(**train_kwargs, val_fraction=0.5).name == "best.safetensors"
    directory = train_kwargs["output"]
    assert (
        len(read_epoch_rows(directory)),
        "of epoch 2" in (directory / "report.html").read_text(),
    ) == (4, True)
    nopad.train(output=directory, resume=True)
    assert len(read_epoch_rows(directory)) == 4
    nopad.train(output=directory, resume=True, patience=3)
    assert len(read_epoch_rows(directory)) == 8


def test_train_draws_sample_boxes_and_keeps_existing_user_file(train_kwargs, capsys):
    directory = train_kwargs["output"]
    directory.mkdir()
    (directory / "settings.yaml").write_text("mine: 1")
    nopad.train(**train_kwargs, augment=[], size_divisible=16)
    assert "settings.yaml is not from this run" in capsys.readouterr().err
    assert (directory / "settings.yaml").read_text() == "mine: 1"
    assert nopad.load(directory / "model.safetensors").size_divisible == 16
    grid = np.asarray(Image.open(directory / "samples.jpg")).astype(int)
    for sample_image in np.split(grid, 4, 1):  # (0, 200, 120) is the color of the drawn boxes
        assert (np.abs(sample_image - (0, 200, 120)).sum(2) < 90).sum() > 50


def test_train_uses_custom_model_and_loss(train_kwargs, monkeypatch):
    del train_kwargs["weights"]
    source_model, calls, original_function = (
        make_small_rcnn(stages=(1,)),
        [],
        roi_heads.fastrcnn_loss,
    )
    initial_weight = source_model.rpn.head.cls_logits.weight.clone()
    with monkeypatch.context() as patch:
        patch.setattr(
            roi_heads, "fastrcnn_loss", lambda *args: calls.append(1) or original_function(*args)
        )
        with pytest.raises(ValueError, match="model cannot be combined with arch"):
            nopad.train(source_model, **train_kwargs, arch="fcos_resnet18_small")
        path = nopad.train(source_model, **train_kwargs)
        assert torch.equal(
            load_file(path)["rpn.head.cls_logits.weight"], source_model.rpn.head.cls_logits.weight
        )
        assert not torch.equal(source_model.rpn.head.cls_logits.weight, initial_weight)
        nopad.train(make_small_rcnn(stages=(1,)), output=path.parent, resume=True, epochs=2)
    assert (len(calls), nopad.Detector(path).class_names) == (2, ["background", "square"])
    assert "had other losses" in run_nopad("train", "--output", path.parent, "--resume").stderr


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"epoch": 3}, TypeError, "unexpected keyword argument 'epoch'"),
        ({"epochs": 0}, ValueError, "epochs: must be positive"),
        ({"schedule": "linear"}, ValueError, "schedule: must be among cosine"),
        ({"tile": 8}, ValueError, "--tile: tile must be from 32"),
        ({"size_divisible": 5000}, ValueError, "--size-divisible"),
        ({"backbone": "resnet18"}, ValueError, "has its own backbone"),
        ({"backbone": "resnet1", "weights": "none"}, ValueError, "timm has no network 'resnet1'"),
        (
            {"backbone": "vit_tiny_patch16_224", "weights": "none"},
            ValueError,
            "no stage of stride 8",
        ),
    ],
)
def test_train_error_mentions_invalid_keyword(train_kwargs, overrides, error, message):
    with pytest.raises(error, match=message):
        nopad.train(**train_kwargs | overrides)
    assert not train_kwargs["output"].exists()


@pytest.mark.parametrize(
    ("arch", "backbone", "weights"),
    [("fcos_resnet18_small", "convnext_atto", "none"), (None, "resnet18.a1_in1k", "imagenet")],
)
def test_timm_backbone_trains_resumes_and_detects(train_kwargs, arch, backbone, weights):
    path = nopad.train(**train_kwargs | {"weights": weights}, arch=arch, backbone=backbone)
    nopad.train(output=path.parent, resume=True, epochs=2)
    keys = load_file(path).keys()
    assert any(key.startswith("backbone.body.network.") for key in keys)
    assert len(nopad.Detector(path, score_threshold=0)(train_kwargs["data"] / "0.png")[0]["boxes"])


def test_training_tiles_match_inference_scale_and_cover_edges():
    config = TrainConfig(
        epochs=1,
        batch_size=4,
        batch_pixels=None,
        lr=1,
        weight_decay=0,
        schedule="constant",
        warm_up=0,
        min_size=[128],
        max_size=999,
        augment=[],
        precision="float32",
        seed=0,
        tile=64,
    )
    sizes = [(200, 300), (40, 200), (50, 60)]
    samples = [
        sample
        for epoch in range(9)
        for step in plan_epoch(sizes, config, epoch, rank_count=1)
        for sample in step[0]  # the batch of rank 0
    ]
    assert Counter(sample.index for sample in samples) == {
        index: 9 * len(_C.compute_tile_rects(size, 64, True)) for index, size in enumerate(sizes)
    }
    coverage = np.zeros(sizes[0], bool)
    for sample in (sample for sample in samples if sample.crop_size != sizes[sample.index]):
        (y, x), (height, width) = sample.crop_origin, sample.crop_size
        assert sample.crop_size == (min(64, sizes[sample.index][0]), 64)
        assert sample.size == (2 * height, 2 * width)
        assert y + height <= sizes[sample.index][0]
        assert x + width <= sizes[sample.index][1]
        coverage[y : y + height, x : x + width] |= sample.index == 0
    assert coverage.mean() > 0.995


def test_tiled_training_detects_small_objects(tmp_path, monkeypatch):
    rng, decode_calls, read_image_chw = np.random.default_rng(0), [], loader.read_image_chw
    document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "square"}]}
    for image_id in range(3):
        pixels = np.full((360, 480, 3), 255, np.uint8)
        for y, x in np.mgrid[:360:60, :480:60].reshape(2, -1).T + rng.integers(30, size=(48, 2)):
            pixels[y : y + 24, x : x + 24, 1:] = 0
            document["annotations"].append(
                {"image_id": image_id, "category_id": 1, "bbox": [int(x), int(y), 24, 24]}
            )
        Image.fromarray(pixels).save(tmp_path / f"{image_id}.png")
        document["images"].append({"id": image_id, "file_name": f"{image_id}.png"})
    (tmp_path / "labels.json").write_text(json.dumps(document))
    monkeypatch.setattr(
        loader, "read_image_chw", lambda *args: decode_calls.append(1) or read_image_chw(*args)
    )
    train_options = {
        "arch": "fcos_resnet18_small",
        "min_size": 96,
        "epochs": 2,
        "lr": 1e-3,
        "val_fraction": 0.3,
    }
    path = nopad.train(data=tmp_path, output=tmp_path / "run", tile=96, **train_options)
    assert len(decode_calls) == 2  # once per image, not per tile or epoch
    tiled, untiled = (
        nopad.evaluate(path, data=tmp_path, val_fraction=0.3, tile=tile) for tile in (None, 0)
    )
    assert tiled["AP50"] == pytest.approx(float(read_epoch_rows(path.parent)[-1]["AP50"]), abs=0.05)
    assert (tiled["AP50"] > 0.8, untiled["AP50"] < 0.2) == (True, True)


@pytest.mark.parametrize("phase", ["validation", "step"])
def test_interrupted_run_writes_same_epoch_rows(train_kwargs, phase, tmp_path, monkeypatch):
    train_kwargs |= {"val_fraction": 0.25, "batch_size": 1}
    nopad.train(**train_kwargs | {"output": tmp_path / "uninterrupted"})
    patch_target, name = (run, "evaluate_detector") if phase == "validation" else (Trainer, "step")
    original_function = getattr(patch_target, name)

    def interrupt_and_call(*arguments):
        signal.raise_signal(signal.SIGINT)
        return original_function(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(patch_target, name, interrupt_and_call)
        with pytest.raises(KeyboardInterrupt):
            nopad.train(**train_kwargs)
    nopad.train(output=train_kwargs["output"], resume=True)
    (row,), (expected,) = (
        read_epoch_rows(train_kwargs["output"]),
        read_epoch_rows(tmp_path / "uninterrupted"),
    )
    assert float(row["images_per_second"]) > 0
    assert row | {"images_per_second": 0} == expected | {"images_per_second": 0}
