"""Tests the anchors and input size that `nopad train` chooses, and the summary that it prints."""

import re

import pytest
import torch
from PIL import Image

import nopad
from commands import data_flags, run_nopad, write_squares
from nopad._data.labels import Annotation, LabeledDataset, LabeledImage
from nopad._training.auto_anchor import AnchorConfig, fit_anchors
from nopad._utils import progress


def fit_anchors_to_boxes(box_sizes, image_size=(480, 640), tile=None, rare_class_box_sizes=()):
    """Fit anchors to one image. Box sizes are (width, height); `image_size` is (height, width)."""
    annotations = [Annotation(name="", category=0, box=(0, 0, *box_size)) for box_size in box_sizes]
    annotations += [
        Annotation(name="", category=1, box=(0, 0, *box_size)) for box_size in rare_class_box_sizes
    ]
    dataset = LabeledDataset("", {0: "a", 1: "b"}, [LabeledImage("", image_size, annotations)])
    return fit_anchors([dataset], ["a", "b"], tile)


def test_fit_anchors_keeps_defaults_that_match():
    config = fit_anchors_to_boxes([(60, 150), (90, 240), (120, 120)])
    assert (config, config.min_sizes, config.max_size) == (
        AnchorConfig(),
        (192, 224, 256, 320, 352, 288),
        512,
    )


def test_fit_anchors_enlarges_input_up_to_image_size():
    assert fit_anchors_to_boxes([(30, 30)] * 9).short_side == 384
    assert fit_anchors_to_boxes([(9, 9)] * 9).short_side == 480
    assert fit_anchors_to_boxes([(9, 9)] * 9, image_size=(3000, 4000)).short_side == 640
    assert fit_anchors_to_boxes([(40, 40)] * 9, image_size=(3000, 4000), tile=512).short_side == 288


def test_fit_anchors_covers_wide_objects_and_rare_class():
    config = fit_anchors_to_boxes([(300, 75)] * 99, rare_class_box_sizes=[(16, 16)])
    assert config.anchor_sizes[0] <= 16 * config.short_side / 480 + 1
    assert config.anchor_sizes[-1] >= 150 * config.short_side / 480 - 1
    assert config.aspect_ratios[0] <= 0.25


def test_small_objects_add_resnet_layer4_and_resume_keeps_backbone_lr(tmp_path):
    document = write_squares(tmp_path, 2)
    for image, annotation in zip(document["images"], document["annotations"], strict=True):
        Image.new("RGB", (330, 330)).save(tmp_path / image["file_name"])
        image["width"] = image["height"] = 330
        annotation["bbox"][2:] = 12, 12
    run_directory = tmp_path / "run"
    result = run_nopad(
        "train", *data_flags(tmp_path, document), "--epochs", 1, "--output", run_directory
    )
    assert "a short side of 320" in result.stdout
    assert run_nopad("train", "--output", run_directory, "--resume", "--epochs", 2).returncode == 0
    model = nopad.load(run_directory / "model.safetensors")
    assert len(model.rpn.anchor_generator.sizes) == 4
    param_groups = torch.load(run_directory / "checkpoint.pt")["optimizer"]["param_groups"]
    assert param_groups[0]["lr"] == pytest.approx(param_groups[1]["lr"] / 10)
    trainable = [weight for weight in model.backbone.body.parameters() if weight.requires_grad]
    assert len(param_groups[0]["params"]) == len(trainable)
    assert model.backbone.body.layer4[1].conv2.weight.requires_grad


@pytest.fixture
def flags(tmp_path):
    data = data_flags(tmp_path, write_squares(tmp_path, 2))
    flags = ("--val-annotations", data[-1], "--weights", "none", "--output", tmp_path / "run")
    return ("train", *data, *flags)


def test_train_prints_header_advice_and_progress(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    result = run_nopad(*flags, "--epochs", 2, "--batch-size", 1)
    model = nopad.load(tmp_path / "run/model.safetensors")
    anchor_sizes = model.rpn.anchor_generator.sizes
    for line in (
        "Model: fasterrcnn_resnet18_small from random weights",
        f"Size: a short side of {model.transform.min_size[-1]} .*, chosen from the labels",
        f"Anchors: {anchor_sizes[0][0]} to {anchor_sizes[-1][-1]} pixels",
        "Device: cpu",
        "This is a small dataset.*--weights",
        "An AP of .* is poor.*--weights",
    ):
        assert re.search(f"(?m)^{line}", result.stdout), line
    assert re.search(r"epoch 1/2: 1 of 2 images, loss [\d.]+, \d+ (s|min) left", result.stderr)


def test_report_shows_every_epoch_and_object_size(flags, tmp_path):
    result = run_nopad(*flags, "--epochs", 3, "--min-size", 40, "--lr", 1e-12, "--freeze")
    assert "chosen from the labels" not in result.stdout
    report_html = (tmp_path / "run/report.html").read_text()
    assert "of epoch 1<" in report_html
    loss_plot, ap_plot = re.findall("(?s)<svg.*?</svg>", report_html.split("<!-- epochs -->")[1])
    assert all(text in loss_plot for text in (">Loss<", ">Epoch<", ">3<"))
    assert ">AP50<" in ap_plot
    assert re.search(r"Under 32 x 32<td>\d\.\d{3}<tr><th>In between<td>-", report_html)
