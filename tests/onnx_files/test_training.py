"""Tests training a YOLO from an ONNX file, with `nopad train` and in a custom loop."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import nopad
from commands import data_flags, run_nopad, run_ranks, write_squares
from models import assert_same_detections
from nopad._training.trainer import Trainer
from query_models import make_smooth_images
from tiny_yolo import CLASS_NAMES, IMAGE_SIZE, TinyYolo, export_onnx

pytestmark = pytest.mark.cpu_only

FIXTURES = Path(__file__).parents[1] / "fixtures"
TARGET = {"boxes": torch.tensor([[10.0, 8, 40, 30]]), "labels": torch.tensor([1])}


@pytest.fixture(scope="module")
def yolo_path(tmp_path_factory):
    metadata = {"names": str(CLASS_NAMES), "license": "AGPL-3.0"}
    path = tmp_path_factory.mktemp("yolo") / "best.onnx"
    return export_onnx(
        TinyYolo(), path, torch.rand(1, 3, IMAGE_SIZE, IMAGE_SIZE), metadata=metadata
    )


@pytest.fixture
def flags(tmp_path, yolo_path):
    data = data_flags(tmp_path, write_squares(tmp_path))
    return "train", *data, "--val-annotations", data[-1], "--weights", yolo_path, "--batch-size", 2


@pytest.mark.parametrize("tile", [None, 64])
def test_loaded_yolo_matches_detector_and_saves_bitwise(yolo_path, tmp_path, tile):
    model, images = (
        nopad.load(yolo_path).eval(),
        make_smooth_images([(96, 96), (41, 90), (150, 70)]),
    )
    model.tile = tile
    expected = nopad.Detector(yolo_path, tile=tile)(images)
    assert all(len(result["scores"]) for result in expected)
    assert_same_detections(pickle.loads(pickle.dumps(model))(images), expected)
    nopad.save(model, saved_path := tmp_path / "saved")
    torch.testing.assert_close(nopad.Detector(saved_path)(images), expected, rtol=0, atol=0)
    torch.testing.assert_close(
        nopad.load(saved_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )
    assert safe_open(saved_path, "pt").metadata()["license"] == "AGPL-3.0"


def test_batch_loss_is_mean_of_image_losses_weighted_by_object_count(yolo_path):
    model, images = nopad.load(yolo_path).double(), make_smooth_images([(96, 96), (41, 90)])
    # The second image has two objects: TARGET's, and a copy shifted by 30 pixels.
    targets = [
        TARGET,
        {
            key: torch.cat([value, value + 30 * value.is_floating_point()])
            for key, value in TARGET.items()
        },
    ]
    unbatched = [model([image], [target]) for image, target in zip(images, targets, strict=True)]
    batched = model(images, targets)
    torch.testing.assert_close(
        batched, {key: (unbatched[0][key] + 2 * unbatched[1][key]) / 3 for key in batched}
    )
    sum(batched.values()).backward()
    assert all(
        weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters()
    )


def test_loss_rejects_out_of_range_label(yolo_path):
    with pytest.raises(ValueError, match="label 2 but the model has 2 classes"):
        nopad.load(yolo_path)(
            make_smooth_images([(50, 50)]), [TARGET | {"labels": torch.tensor([2])}]
        )


@pytest.mark.parametrize(
    ("task", "name"), [("segment", "masks"), ("pose", "keypoints"), ("obb", "oriented boxes")]
)
def test_load_rejects_untrainable_head(task, name):
    with pytest.raises(ValueError, match=f"a YOLO that predicts {name} "):
        nopad.load(FIXTURES / f"version_3_yolo_{task}.safetensors")


def test_fine_tuning_keeps_known_class_and_frozen_backbone(tmp_path, yolo_path):
    document = write_squares(tmp_path)
    document["categories"] = [{"id": 7, "name": "ring"}, {"id": 8, "name": "Disc"}]
    flags = ("--weights", yolo_path, "--epochs", 1, "--lr", 1e-6, "--freeze")
    flags += ("--output", tmp_path / "run")
    result = run_nopad("train", *data_flags(tmp_path, document), *flags)
    assert "keep their weights: 'Disc'; these are new to the model: 'ring'" in result.stdout
    pretrained, tuned = nopad.load(yolo_path), nopad.load(tmp_path / "run/model.safetensors")
    assert tuned.class_names == ["ring", "Disc"]
    for pretrained_layer, tuned_layer in zip(
        pretrained.class_layers, tuned.class_layers, strict=True
    ):
        torch.testing.assert_close(
            tuned_layer.weight[1], pretrained_layer.weight[1], rtol=0, atol=1e-5
        )
        assert (tuned_layer.weight[0] - pretrained_layer.weight[0]).abs().max() > 0.1
    torch.testing.assert_close(
        tuned.backbone.state_dict(), pretrained.backbone.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(tuned.neck[0].bias, pretrained.neck[0].bias)
    assert all(weight.requires_grad for weight in tuned.parameters())


@pytest.mark.parametrize("extra_flags", [("--ema", "--augment", "mosaic", "scale"), ("--tile", 64)])
def test_interrupted_yolo_run_resumes_to_equal_weights(flags, tmp_path, monkeypatch, extra_flags):
    flags = (*flags, *extra_flags, "--epochs", 2, "--checkpoint-minutes", 0)
    step, calls = Trainer.step, []

    def interrupt_fourth_step(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", interrupt_fourth_step)
    assert run_nopad(*flags, "--output", tmp_path / "stopped").returncode == 130
    assert (
        "Resuming at step"
        in run_nopad("train", "--output", tmp_path / "stopped", "--resume").stdout
    )
    assert run_nopad(*flags, "--output", tmp_path / "uninterrupted").returncode == 0
    state_dicts = (
        load_file(tmp_path / name / "model.safetensors") for name in ("stopped", "uninterrupted")
    )
    torch.testing.assert_close(*state_dicts, rtol=0, atol=0)
    assert (
        "Nothing is left to do"
        in run_nopad("train", "--output", tmp_path / "uninterrupted", "--resume").stdout
    )


def test_two_ranks_match_one_rank_with_double_batch(flags, tmp_path):
    # --augment with no values disables augmentation.
    flags = (*flags, "--epochs", 1, "--augment", "--lr", 1e-4, "--output")
    result = run_ranks("-m", "nopad", *flags, tmp_path / "two")
    assert result.returncode == 0, result.stderr
    assert run_nopad(*flags, tmp_path / "one", "--batch-size", 4).returncode == 0
    state_dicts = (load_file(tmp_path / name / "model.safetensors") for name in ("two", "one"))
    torch.testing.assert_close(*state_dicts, rtol=0, atol=5e-6)


@pytest.mark.parametrize("name", ["yolov5n", "yolox_nano"])
def test_pretrained_yolo_learns_bccd(real_data, tmp_path, name):
    settings = {"max_size": 192, "epochs": 2, "batch_size": 4, "output": tmp_path}
    best_model_path = nopad.train(
        weights=real_data / f"models/{name}.onnx", data=real_data / "bccd", **settings
    )
    assert nopad.evaluate(best_model_path, data=real_data / "bccd")["classes"]["WBC"]["AP50"] > 0.8
