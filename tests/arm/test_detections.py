"""The Arm build of `nopad-detect` under qemu, compared with the native build."""

import json
import os
import subprocess
from pathlib import Path

import pycocotools.mask
import pytest
import torch
from PIL import Image
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import box_iou

import nopad
from commands import NOPAD_DETECT, SAMPLES, run_nopad
from models import assert_same_detections, randomize_weights

ARM_BUILD = Path(__file__).parents[2] / "build/arm"

pytestmark = pytest.mark.arm
parametrize_cpus = pytest.mark.parametrize("cpu", ["cortex-a76", "max"])  # qemu's -cpu values


def make_qemu_command(cpu, *qemu_options):
    executable = ARM_BUILD / "detection/nopad-detect"
    return ["qemu-aarch64", "-L", ARM_BUILD / "root", "-cpu", cpu, *qemu_options, executable]


def run_detect(command, *arguments):
    """Return the list of JSON detections for each image."""
    result = subprocess.run(
        [*command, "--json", "-", *map(str, arguments)],
        env=os.environ | {"OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return [entry["detections"] for entry in json.loads(result.stdout)]


def convert_to_tensors(detections_per_image):
    return [
        {
            "boxes": torch.tensor([detection["box"] for detection in detections]).view(-1, 4),
            "scores": torch.tensor([detection["score"] for detection in detections]),
            "labels": torch.tensor([detection["label"] for detection in detections]),
        }
        for detections in detections_per_image
    ]


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    Image.open(SAMPLES / "astronaut.png").crop((0, 0, 400, 512)).save(directory / "a.png")
    Image.open(SAMPLES / "chelsea.png").save(directory / "b.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module", params=["default", "yolox_nano", "mask_rcnn"])
def model_flags(request, tmp_path_factory):
    """Return nopad-detect flags for a model: pretrained, or random weights for Mask R-CNN."""
    if request.param == "default":
        return ()
    model_path = tmp_path_factory.mktemp("model") / "model.safetensors"
    if request.param == "yolox_nano":
        onnx_path = request.getfixturevalue("real_data") / "models/yolox_nano.onnx"
        assert run_nopad("convert", onnx_path, "--output", model_path).returncode == 0
        return "--model", model_path, "--threshold", 0.05
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=4,
        min_size=96,
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=4,
    )
    nopad.save(nopad.from_torchvision(randomize_weights(model).eval()), model_path)
    return "--model", model_path


@parametrize_cpus
def test_arm_exact_precision_matches_x86_and_is_invariant_to_batch_and_thread_count(
    cpu, model_flags, image_paths
):
    command = make_qemu_command(cpu)
    actual = run_detect(command, *model_flags, "--threads", 2, *image_paths)
    expected = run_detect([NOPAD_DETECT], *model_flags, *image_paths)
    assert expected[0]
    assert_same_detections(convert_to_tensors(actual), convert_to_tensors(expected))
    for arm_detections, x86_detections in zip(actual, expected, strict=True):
        for arm_detection, x86_detection in zip(arm_detections, x86_detections, strict=True):
            if "mask" in x86_detection:
                masks = pycocotools.mask.decode([arm_detection["mask"], x86_detection["mask"]])
                assert (masks[..., 0] != masks[..., 1]).mean() < 1e-4
    assert run_detect(command, *model_flags, "--threads", 3, image_paths[0]) == actual[:1]


@parametrize_cpus
@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 0.02), ("int8", 0.1)])
@pytest.mark.parametrize("model_flags", ["default", "yolox_nano"], indirect=True)
def test_arm_low_precision_is_close_to_exact(cpu, precision, tolerance, model_flags, image_paths):
    (actual,) = convert_to_tensors(
        run_detect(make_qemu_command(cpu), *model_flags, "--precision", precision, image_paths[0])
    )
    (expected,) = convert_to_tensors(run_detect([NOPAD_DETECT], *model_flags, image_paths[0]))
    is_confident = expected["scores"] > 0.5
    ious, match_indices = box_iou(expected["boxes"][is_confident], actual["boxes"]).max(1)
    assert is_confident.any()
    assert ious.min() > 1 - 2 * tolerance
    assert (
        actual["scores"][match_indices] - expected["scores"][is_confident]
    ).abs().max() < tolerance
    box_error = (actual["boxes"][match_indices] - expected["boxes"][is_confident]).abs().max()
    assert box_error > 0.005, f"--precision {precision} had no effect"


@pytest.mark.parametrize("page_size", [16384, 65536])
def test_arm_with_large_page_size_matches_x86(page_size, image_paths):
    arguments = "--min-size", 128, image_paths[0]
    actual = run_detect(make_qemu_command("cortex-a76", "-p", str(page_size)), *arguments)
    expected = run_detect([NOPAD_DETECT], *arguments)
    assert_same_detections(convert_to_tensors(actual), convert_to_tensors(expected))
