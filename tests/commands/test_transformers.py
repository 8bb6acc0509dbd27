"""Tests of the command line with Hugging Face transformers checkpoints."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torchvision.io import decode_image
from torchvision.transforms.functional import pil_to_tensor

import nopad
from commands import SAMPLES, data_flags, run_app, run_nopad, run_ranks, write_squares
from models import assert_same_detections
from nopad._training.trainer import Trainer
from query_models import (
    ARCHITECTURES,
    detect_with_transformers,
    make_processor,
    make_transformers_model,
)

DETR_HUB_ID = "facebook/detr-resnet-50"


def write_checkpoint(directory, architecture, **config_overrides):
    hf_model = make_transformers_model(
        architecture, id2label=dict(enumerate(["a", "b", "square", "c"])), **config_overrides
    )
    for component in (hf_model, make_processor(architecture)):
        component.save_pretrained(directory / "pretrained")
    return hf_model


def test_detr_from_hub_matches_transformers(tmp_path):
    model_path = tmp_path / "detr.safetensors"
    assert run_nopad("convert", DETR_HUB_ID, "--output", model_path).returncode == 0
    paths = [SAMPLES / f"{name}.png" for name in ("chelsea", "coffee", "astronaut")]
    run_app("--model", model_path, "--json", tmp_path / "actual.json", *paths)
    results = [entry["detections"] for entry in json.loads((tmp_path / "actual.json").read_text())]
    for name, actual in zip(("cat", "cup", "person"), results, strict=True):
        assert name in {entry["name"] for entry in actual if entry["score"] > 0.9}
    json_key_by_field = {"boxes": "box", "scores": "score", "labels": "label"}
    actual = [
        {
            key: torch.tensor([entry[name] for entry in entries])
            for key, name in json_key_by_field.items()
        }
        for entries in results
    ]
    images = [decode_image(path, "RGB") for path in paths]
    hf_model = hf.DetrForObjectDetection.from_pretrained(DETR_HUB_ID)
    processor = hf.AutoImageProcessor.from_pretrained(DETR_HUB_ID)
    assert_same_detections(actual, detect_with_transformers(hf_model, processor, images))


@pytest.mark.parametrize("task", ["detection", "structure-recognition"])
def test_table_transformer_from_hub_matches_transformers(task):
    name, page = f"microsoft/table-transformer-{task}", Image.new("RGB", (620, 400), "white")
    draw = ImageDraw.Draw(page)
    for row, column in np.ndindex(6, 4):
        x, y = 60 + 125 * column, 70 + 40 * row
        draw.rectangle((x, y, x + 125, y + 40), outline="black")
        draw.text(
            (x + 20, y + 10), f"{row * column}.5 kg" if row else "Weight", "black", font_size=16
        )
    images = [pil_to_tensor(image) for image in (page, page.crop((20, 40, 600, 330)))]
    hf_model = hf.TableTransformerForObjectDetection.from_pretrained(name)
    expected = detect_with_transformers(
        hf_model, hf.AutoImageProcessor.from_pretrained(name), images
    )
    assert_same_detections(actual := (detector := nopad.Detector(name))(images), expected)
    assert "table" in {
        detector.class_names[label] for label in actual[0]["labels"][actual[0]["scores"] > 0.9]
    }


@pytest.mark.parametrize(
    "architecture",
    [architecture for architecture in ARCHITECTURES if "discrete" not in architecture],
)
def test_fine_tuning_keeps_weights_of_known_classes(tmp_path, architecture):
    hf_model, coco_document = write_checkpoint(tmp_path, architecture), write_squares(tmp_path, 2)
    coco_document["categories"].append({"id": 9, "name": "new"})
    flags = ("--weights", tmp_path / "pretrained", "--output", tmp_path / "run")
    flags += ("--epochs", "1", "--lr", "1e-9")
    result = run_nopad("train", *data_flags(tmp_path, coco_document), *flags, "--save-half")
    assert result.returncode == 0, result.stderr
    tuned = nopad.load(tmp_path / "run/model.safetensors")
    assert (tuned.class_names, tuned.category_ids) == (["square", "new"], [7, 9])
    assert tuned.source.config.id2label == {0: "square", 1: "new"}
    original_state = hf_model.state_dict()
    class_head_weights = {
        key: value
        for key, value in tuned.state_dict().items()
        if value.shape != original_state[key].shape
    }
    assert class_head_weights
    # "square" moves from label 2 to 0. Any output after the four classes is "no object" or padding.
    for key, weights in class_head_weights.items():
        is_proposal_head = architecture == "deformable_two_stage" and torch.equal(
            original_state[key], original_state["class_embed.2." + key.rpartition(".")[2]]
        )
        torch.testing.assert_close(
            (weights[0], weights[2:]),
            (original_state[key][0 if is_proposal_head else 2], original_state[key][4:]),
            atol=2e-3,
            rtol=0,
        )


@pytest.mark.sweep
def test_fixed_size_model_learns_with_aspect_ratio_resize(tmp_path):
    write_checkpoint(tmp_path, "rt_detr_v2")
    data = data_flags(tmp_path, write_squares(tmp_path, 16))
    flags = ("--weights", tmp_path / "pretrained", "--min-size", "64", "--max-size", "256")
    flags += ("--lr", "3e-3", "--augment")  # --augment with no values disables augmentation
    result = run_nopad("train", *data, *flags, "--epochs", "24", "--output", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    model_path = tmp_path / "run/model.safetensors"
    assert nopad.load(model_path).transform.fixed_size is None
    run_nopad("evaluate", "--model", model_path, *data, "--json", tmp_path / "scores.json")
    metrics = json.loads((tmp_path / "scores.json").read_text())
    assert metrics["AP50"] > 0.8  # The only class has label 0, which must not be skipped.


@pytest.mark.parametrize("architecture", ["detr", pytest.param("d_fine", marks=pytest.mark.sweep)])
def test_interrupted_run_resumes_bitwise(tmp_path, architecture, monkeypatch):
    write_checkpoint(tmp_path, architecture, dropout=0.1)
    data = data_flags(tmp_path, write_squares(tmp_path))
    flags = (*data, "--weights", tmp_path / "pretrained", "--epochs", "2", "--batch-size", "2")
    assert run_nopad("train", *flags, "--output", tmp_path / "uninterrupted").returncode == 0
    step, calls = Trainer.step, []

    def interrupt_third_step(*arguments):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", interrupt_third_step)
    assert run_nopad("train", *flags, "--output", tmp_path / "interrupted").returncode == 143
    assert (
        run_nopad("train", *flags, "--output", tmp_path / "interrupted", "--resume").returncode == 0
    )
    assert len(calls) == 4
    torch.testing.assert_close(
        *(
            load_file(tmp_path / run / "model.safetensors")
            for run in ("uninterrupted", "interrupted")
        ),
        rtol=0,
        atol=0,
    )


def test_distributed_training_handles_rank_without_objects(tmp_path):
    write_checkpoint(tmp_path, "d_fine")
    coco_document = write_squares(tmp_path)
    del coco_document["annotations"][1:]
    flags = ("--weights", tmp_path / "pretrained", "--output", tmp_path / "run")
    flags += ("--epochs", "1", "--batch-size", "1")
    result = run_ranks("-m", "nopad", "train", *data_flags(tmp_path, coco_document), *flags)
    assert result.returncode == 0, result.stderr


def test_convert_applies_min_size_and_protects_checkpoint_directory(tmp_path, detect):
    write_checkpoint(tmp_path, "rt_detr")
    pretrained, model_path = tmp_path / "pretrained", tmp_path / "model.safetensors"
    result = run_nopad("convert", pretrained, "--output", pretrained / "model.safetensors")
    assert "input" in result.stderr
    flags = ("--model", pretrained, "--json", pretrained / "config.json", SAMPLES / "chelsea.png")
    assert "would replace the input" in run_nopad("detect", *flags).stderr
    result = run_nopad("convert", pretrained, "--output", model_path, "--prefix", "x")
    assert "drop --prefix" in result.stderr
    assert (
        run_nopad("convert", pretrained, "--output", model_path, "--min-size", "128").returncode
        == 0
    )
    Image.open(SAMPLES / "chelsea.png").save(path := tmp_path / "cat.png")
    (entry,) = detect("--model", model_path, path).entries
    (expected,) = nopad.Detector(pretrained, min_size=128)([decode_image(path)])
    torch.testing.assert_close(
        torch.tensor([detection["box"] for detection in entry["detections"]]),
        expected["boxes"],
        atol=0.01,
        rtol=0,
    )


def test_mistyped_path_is_not_looked_up_on_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    for name in ("run/model", "other/model.safetensors"):
        with pytest.raises(ValueError, match="no such file"):
            nopad.Detector(name)


@pytest.mark.parametrize("mismatch", ["lacks a key", "has an extra key", "other version"])
def test_incompatible_file_error_mentions_transformers_version(mismatch, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "detr")
    data, run = data_flags(tmp_path, write_squares(tmp_path, 1)), tmp_path / "run"
    run_nopad("train", *data, "--weights", tmp_path / "pretrained", "--epochs", 1, "--output", run)
    expected_text = f"written with transformers {hf.__version__}"
    original_init = hf.DetrForObjectDetection.__init__

    def modified_init(self, config):
        original_init(self, config)
        if mismatch == "lacks a key":
            self.gain = torch.nn.Parameter(torch.ones(1))
        elif mismatch == "has an extra key":
            del self.model.decoder.layernorm

    monkeypatch.setattr(hf.DetrForObjectDetection, "__init__", modified_init)
    if mismatch == "other version":
        monkeypatch.setattr("transformers.__version__", "6.0.0")
    with pytest.raises(ValueError, match=expected_text):
        nopad.load(run / "model.safetensors")
    stderr = run_nopad("train", "--output", run, "--resume", "--epochs", 2).stderr
    assert expected_text in stderr
    assert "corrupt" not in stderr


# RF-DETR's loss function calls all_reduce, so a rank that skipped it would cause a deadlock.
@pytest.mark.parametrize("architecture", ["detr", "rf_detr"])
def test_non_finite_loss_on_one_rank_stops_all_ranks(architecture, tmp_path):
    hf_model, processor = make_transformers_model(architecture), make_processor(architecture)
    first_conv = next(layer for layer in hf_model.modules() if isinstance(layer, torch.nn.Conv2d))
    first_conv.weight.data.fill_(1e38)  # A black image gives 0, and any other image overflows.
    processor.do_normalize = False
    for component in (hf_model, processor):
        component.save_pretrained(tmp_path / "pretrained")
    data = data_flags(tmp_path, write_squares(tmp_path, 2))
    Image.new("RGB", Image.open(tmp_path / "0.png").size).save(tmp_path / "0.png")
    flags = ("--weights", tmp_path / "pretrained", "--batch-size", 1, "--output", tmp_path / "run")
    result = run_ranks("-m", "nopad", "train", *data, *flags)
    assert f"the loss is not finite on {tmp_path / '1.png'};" in result.stderr
