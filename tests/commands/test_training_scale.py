"""Tests that training resizes images as inference does, and allows enough detections per image."""

import math
import re

import pytest
import torch
from torchvision.transforms import v2

import nopad
from commands import run_nopad
from dense_models import make_dense_model
from models import make_small_rcnn
from query_models import make_processor, make_transformers_model
from tiny_yolo import TinyYolo, export_onnx
from training_runs import BOX, TINY_YOLO, export_rectangular_yolo, record_run, write_dataset

pytestmark = pytest.mark.cpu_only
SLOW_SWEEP = pytest.mark.sweep  # slow cases, which only `make sweep` runs


@pytest.fixture(scope="module")
def get_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")

    def get_weights(family):
        if family == "square_yolo":
            return TINY_YOLO
        file = directory / (family + (".onnx" if family == "yolo" else ".safetensors"))
        if file.exists():
            return file
        if family == "yolo":
            return export_rectangular_yolo(file)
        if family == "rcnn":
            model = nopad.from_torchvision(make_small_rcnn(stages=(1,), min_size=64, max_size=120))
        elif family in ("retinanet", "fcos", "ssd"):
            model = nopad.from_torchvision(make_dense_model(family))
        else:
            model = nopad.from_transformers(make_transformers_model(family), make_processor(family))
        model.detection_limit = 5
        nopad.save(model, file)
        return file

    return get_weights


def record_training(weights, data_yaml, output, *flags):
    """Record a run without optimizer steps. Augmentation is off unless `flags` starts with one."""
    common_flags = ("--weights", weights, "--data", data_yaml, "--output", output, "--epochs", 1)
    return record_run(*common_flags, "--val-fraction", 0, "--augment", *flags, optimize=False)


def record_inference_sizes(file, image_size, monkeypatch):
    """Return the resized sizes that the saved model runs on: the full image, then the tiles."""
    model, sizes = nopad.load(file).eval(), []
    model.tile, detect = model.tile or 10_000, model._detect

    def record_size(images):
        sizes.extend(images.resized)
        return detect(images)

    monkeypatch.setattr(model, "_detect", record_size)
    model([torch.rand(3, *image_size)])
    return sizes


@pytest.mark.parametrize(
    ("family", "image_size", "flags"),
    [
        ("yolo", (150, 150), ()),
        ("yolo", (200, 90), ()),
        ("yolo", (40, 400), ()),
        ("yolo", (150, 150), ("--max-size", 160)),
        ("yolo", (200, 90), ("--max-size", 96)),
        ("yolo", (200, 90), ("--min-size", 64)),
        ("yolo", (112, 64), ("--tile", 64)),
        ("rcnn", (200, 90), ("--min-size", 50)),
        ("rcnn", (112, 64), ("--tile", 64, "--max-size", 48)),
        pytest.param("ssd", (112, 64), ("--tile", 64), marks=SLOW_SWEEP),
        pytest.param("detr", (200, 90), ("--max-size", 100), marks=SLOW_SWEEP),
        pytest.param("rt_detr_v2", (200, 90), (), marks=SLOW_SWEEP),
        pytest.param("rt_detr_v2", (112, 64), ("--tile", 64, "--min-size", 96), marks=SLOW_SWEEP),
    ],
)
def test_training_sizes_match_inference(
    family, image_size, flags, get_weights, tmp_path, monkeypatch
):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"], size=image_size)
    run = record_training(get_weights(family), data_yaml, tmp_path / "run", *flags)
    expected = record_inference_sizes(tmp_path / "run/model.safetensors", image_size, monkeypatch)
    # The model families round sizes differently.
    torch.testing.assert_close(sorted(set(run.sizes)), sorted(set(expected)), rtol=0, atol=1)


def test_max_size_overrides_exported_letterbox(get_weights, tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"], size=(80, 80))
    assert record_training(get_weights("yolo"), data_yaml, tmp_path / "a").sizes == [(64, 64)]
    assert record_training(
        get_weights("yolo"), data_yaml, tmp_path / "b", "--max-size", 160
    ).sizes == [(160, 160)]


def test_90_degree_rotation_keeps_scale_in_rectangular_letterbox(get_weights, tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 12, size=(40, 80))
    run = record_training(get_weights("yolo"), data_yaml, tmp_path / "run", "quarter-turn")
    assert set(run.sizes) == {(64, 128), (128, 64)}


def test_max_size_is_rounded_as_in_inference(get_weights, tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"], size=(80, 80))
    run = record_training(get_weights("yolo"), data_yaml, tmp_path / "run", "--max-size", 100)
    assert run.sizes == [(128, 128)]
    record_run("--output", tmp_path / "run", "--resume", "--epochs", 2, optimize=False)


class YoloWithConstantArea(TinyYolo):
    """Divides by a hard-coded feature map area, so that only a 64 x 160 input is valid."""

    def compute_levels(self, images):
        fine, coarse = super().compute_levels(images)
        return fine + fine.sum((2, 3), keepdim=True) / 160, coarse


@pytest.mark.filterwarnings("ignore:.*exported size")
def test_static_shape_yolo_trains_within_its_input_size(tmp_path):
    weights = export_onnx(
        YoloWithConstantArea(), tmp_path / "fixed.onnx", torch.rand(1, 3, 64, 160)
    )
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"] * 4, size=(40, 80))
    flags = ("--weights", weights, "--data", data_yaml, "--epochs", 1, "--output")
    assert set(record_run(*flags, tmp_path / "run").sizes) == {(64, 128)}
    for extra_flags in (("--augment", "scale"), ("--augment", "quarter-turn"), ("--max-size", 320)):
        result = run_nopad("train", *flags, tmp_path / "other", *extra_flags)
        assert (result.returncode, "fixed input size" in result.stderr) == (1, True)

    def enlarge(image, target):
        return v2.Pad(50)(image, target)

    nopad.train(
        weights=weights, data=data_yaml, epochs=1, output=tmp_path / "own", transform=enlarge
    )


@pytest.mark.parametrize("max_size", [None, 96])
def test_loaded_model_uses_same_scale_in_train_and_eval(get_weights, max_size, monkeypatch):
    model, sizes = nopad.load(get_weights("yolo")), []
    model.transform.max_size = max_size or model.transform.max_size
    run_network = model._run_network

    def record_size(images, *arguments):
        sizes.append(images.resized)
        return run_network(images, *arguments)

    monkeypatch.setattr(model, "_run_network", record_size)
    images = [torch.rand(3, 80, 80)]
    targets = [{"boxes": torch.tensor([[5.0, 5, 50, 50]]), "labels": torch.tensor([0])}]
    model.train()(images, targets)
    model.eval()(images)
    assert [batch_sizes[0] for batch_sizes in sizes] == [(max_size or 64,) * 2] * 2
    model.tile = 40
    with pytest.warns(UserWarning, match="crop the training images to 40 x 40"):
        model.train()(images, targets)


def make_grid_labels(object_count):
    """Return YOLO labels for `object_count` objects, in rows of 20."""
    centers = (((index % 20 + 0.5) / 20, (index // 20 + 0.5) / 20) for index in range(object_count))
    return "".join(f"0 {x} {y} 0.04 0.04\n" for x, y in centers)


@pytest.mark.parametrize(
    ("family", "object_count"),
    [
        ("square_yolo", 400),
        ("rcnn", 180),
        ("fcos", 180),
        pytest.param("ssd", 90, marks=SLOW_SWEEP),
        ("detr", 9),
    ],
)
def test_detection_limit_rises_to_object_count(family, object_count, get_weights, tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [make_grid_labels(object_count)], size=(200, 200))
    run = record_training(get_weights(family), data_yaml, tmp_path / "run")
    assert "--detections-per-image" not in run.stderr
    size_options = {"max_size": 320} if family == "square_yolo" else {}
    thresholds = {"score_threshold": 0} | ({} if family == "detr" else {"nms_threshold": 1})
    detector = nopad.Detector(tmp_path / "run/model.safetensors", **thresholds, **size_options)
    assert len(detector(tmp_path / "data/images/0.png")[0]["boxes"]) >= object_count
    record_run("--output", tmp_path / "run", "--resume", "--epochs", 2, optimize=False)


@pytest.mark.parametrize(
    ("flags", "expected"), [(("--detections-per-image", 7), 7), (("--tile", 100), 150), ((), 600)]
)
def test_detection_limit_is_per_tile_and_overridden_by_flag(flags, expected, get_weights, tmp_path):
    data_yaml = write_dataset(tmp_path / "data", [make_grid_labels(400)], size=(200, 200))
    record_training(get_weights("rcnn"), data_yaml, tmp_path / "run", *flags)
    assert nopad.load(tmp_path / "run/model.safetensors").roi_heads.detections_per_img == expected


def test_detection_limit_covers_validation_images(get_weights, tmp_path):
    write_dataset(tmp_path / "other", [make_grid_labels(20)], first_seed=9)
    data_yaml = write_dataset(tmp_path / "data", [f"0 {BOX}"], val=str(tmp_path / "other/images"))
    record_training(get_weights("rcnn"), data_yaml, tmp_path / "run")
    assert nopad.load(tmp_path / "run/model.safetensors").roi_heads.detections_per_img == 30


@pytest.mark.parametrize(
    "family",
    [
        "yolo",
        "rcnn",
        *(pytest.param(name, marks=SLOW_SWEEP) for name in ("fcos", "ssd", "rt_detr_v2", None)),
    ],
)
def test_tiny_object_warning_suggests_flags_that_fix_it(family, get_weights, tmp_path):
    """A `family` of None trains the default architecture from random weights."""
    relative_box_size = 12 / 400 if family else 12 / 2000
    size = (400, 400) if family else (2000, 2000)
    data_yaml = write_dataset(
        tmp_path / "data", [f"0 0.5 0.5 {relative_box_size} {relative_box_size}"], size=size
    )
    weights = get_weights(family) if family else "none"
    (warning,) = re.findall(
        "Warning: 1 of 1 objects.*", record_training(weights, data_yaml, tmp_path / "run").stderr
    )
    suggestions = re.findall(r"--tile \d+|(?:--min-size \d+ )?--max-size \d+", warning)
    assert len(suggestions) == (2 if family not in ("ssd", None) else 1), warning
    for index, suggestion in enumerate(suggestions):
        run = record_training(weights, data_yaml, tmp_path / f"run{index}", *suggestion.split())
        assert "Warning" not in run.stderr
        boxes = torch.cat([target["boxes"] for target in run.targets])
        assert math.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1).max()) >= 8


def test_tiny_object_warning_names_affected_class(tmp_path):
    labels = [
        f"0 {BOX}\n0 0.7 0.5 0.3 0.6\n0 0.5 0.5 0.9 0.9\n0 0.5 0.2 0.5 0.3\n1 0.5 0.5 0.04 0.04"
    ]
    data_yaml = write_dataset(tmp_path / "data", labels * 2, ("player", "ball"))
    assert (
        "2 of 2 objects of 'ball' are under 8"
        in record_training(TINY_YOLO, data_yaml, tmp_path / "run").stderr
    )
