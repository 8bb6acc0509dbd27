"""Tests the commands on RetinaNet, FCOS and SSD."""

import json

import pytest
import torch
import torchvision

import nopad
from commands import data_flags, run_nopad, write_squares
from dense_models import make_dense_model, randomize_dense_weights
from models import assert_same_detections, detect_unbatched, make_random_images, make_small_rcnn
from nopad._training.architectures import restore_ssdlite_tail
from nopad._training.config import TrainConfig
from nopad._training.trainer import Trainer
from nopad._utils.distributed import DistributedContext

SSDLITE = "ssdlite320_mobilenet_v3_large"


def run_training(directory, coco_document, *flags):
    result = run_nopad(
        "train", *data_flags(directory, coco_document), "--output", directory / "run", *flags
    )
    assert result.returncode == 0, result.stderr
    return directory / "run/model.safetensors"


def test_small_fcos_learns_squares(tmp_path):
    flags = ("--arch", "fcos_resnet18_small", "--weights", "none", "--min-size", 64)
    model_path = run_training(
        tmp_path, write_squares(tmp_path, 40), *flags, "--lr", 1e-3, "--epochs", 5
    )
    data = data_flags(tmp_path, write_squares(tmp_path))
    run_nopad("evaluate", "--model", model_path, *data, "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["AP50"] > 0.8


@pytest.mark.parametrize("family", ["retinanet", "fcos", "ssd"])
def test_fine_tuning_keeps_weights_of_known_classes(tmp_path, family):
    source_model = nopad.from_torchvision(make_dense_model(family))
    nopad.save(source_model, tmp_path / "start.safetensors", ["background", "a", "square", "b"])
    flags = ("--weights", tmp_path / "start.safetensors", "--epochs", "1", "--lr", "1e-9")
    tuned = nopad.load(run_training(tmp_path, write_squares(tmp_path, 2), *flags))
    assert (tuned.class_names, tuned.transform.fixed_size) == (
        ["background", "square"],
        source_model.transform.fixed_size,
    )
    layer = "head.classification_head." + ("module_list.0" if family == "ssd" else "cls_logits")
    tuned_weight, source_weight = (
        model.get_submodule(layer).weight for model in (tuned, source_model)
    )
    # The weights have shape [anchors * classes, ...]. Source classes 0 and 2 are kept.
    torch.testing.assert_close(
        tuned_weight.unflatten(0, (-1, 2)), source_weight.unflatten(0, (-1, 4))[:, [0, 2]]
    )


def test_coco_weights_load_by_name(tmp_path, monkeypatch):
    url = torchvision.models.get_model_weights(SSDLITE).DEFAULT.url
    source_model = randomize_dense_weights(
        torchvision.models.get_model(SSDLITE, weights_backbone=None)
    ).eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(source_model.state_dict(), tmp_path / "hub/checkpoints" / url.rpartition("/")[2])
    detector, images = nopad.Detector(SSDLITE), make_random_images([(60, 90)])
    assert detector.class_names[1] == "person"
    torch.testing.assert_close(
        detector(images)[0]["scores"],
        detect_unbatched(source_model, images)[0]["scores"],
        atol=1e-3,
        rtol=0,
    )
    flags = ("--arch", SSDLITE, "--weights", "coco", "--epochs", 1)
    model_path = run_training(tmp_path, write_squares(tmp_path, 2), *flags)
    assert nopad.Detector(model_path).class_names == ["background", "square"]


@pytest.mark.parametrize("name", ["retinanet_resnet50_fpn", "fcos_resnet50_fpn", SSDLITE])
def test_convert_builds_model_from_arch_name(tmp_path, name):
    sizes = {} if name == SSDLITE else {"min_size": 64, "max_size": 90}
    source_model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **sizes)
    if name == SSDLITE:
        restore_ssdlite_tail(source_model)  # the full-width last stages, as with ImageNet weights
    torch.save(randomize_dense_weights(source_model).eval().state_dict(), tmp_path / "model.pth")
    flags = [
        argument for key, size in sizes.items() for argument in ("--" + key.replace("_", "-"), size)
    ]
    model_path = tmp_path / "out"
    result = run_nopad(
        "convert", tmp_path / "model.pth", "--arch", name, "--output", model_path, *flags
    )
    assert result.returncode == 0, result.stderr
    model, images = nopad.load(model_path).eval(), make_random_images([(50, 60)])
    model.detections_per_img = source_model.detections_per_img = 5
    assert_same_detections(nopad.Detector(model)(images), detect_unbatched(source_model, images))


@pytest.mark.parametrize("batch_size", [1, 2])
def test_ssdlite_trains_on_odd_image_count_but_rejects_batch_size_1(batch_size, tmp_path):
    flags = ("--arch", "ssdlite320_mobilenet_v3_large", "--weights", "none", "--epochs", 1)
    data = data_flags(tmp_path, write_squares(tmp_path, 3))
    result = run_nopad("train", *data, *flags, "--batch-size", batch_size, "--output", tmp_path)
    assert (tmp_path / "model.safetensors").exists() == (batch_size == 2), result.stderr
    assert ("raise --batch-size" in result.stderr) == (batch_size == 1)


def test_batch_norm_on_one_value_per_channel_error_suggests_larger_batch():
    model = nopad.from_torchvision(make_small_rcnn(stages=(1, 2, 3, 4), norm=torch.nn.BatchNorm2d))
    config = TrainConfig(
        epochs=1,
        batch_size=1,
        batch_pixels=None,
        lr=1e-3,
        weight_decay=0,
        schedule="constant",
        warm_up=0,
        min_size=[32],
        max_size=32,
        augment=[],
        precision="float32",
        seed=0,
    )
    trainer = Trainer(model, config, DistributedContext(torch.device("cpu")))
    images = nopad.ImageBatch.from_list(make_random_images([(32, 32)]))  # 1x1 at a stride of 32
    target = {"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1])}
    with pytest.raises(ValueError, match="raise --batch-size") as error:
        trainer.step(images, [target], 1e-3, [])
    assert isinstance(error.value.__cause__, nopad._C.SingleValueStatisticsError)
