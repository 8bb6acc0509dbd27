"""Tests the CUDA paths of the models, `Detector` and the commands against CPU references."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file

import nopad
from commands import data_flags, run_nopad, write_squares
from dense_models import compute_unbatched_losses, make_dense_model
from models import (
    assert_same_detections,
    detect_unbatched,
    make_random_images,
    make_random_targets,
    make_small_rcnn,
)

pytestmark = pytest.mark.gpu

SIZES = [(97, 131), (150, 83)]


def move_targets(targets, device):
    return [{key: value.to(device) for key, value in target.items()} for target in targets]


# "halo_tiles" convolves tiles of all images in one call, and "images" makes one call per image.
@pytest.mark.parametrize("conv_mode", ["halo_tiles", "images"])
def test_rcnn_matches_torchvision(device, conv_mode, monkeypatch):
    monkeypatch.setenv("NOPAD_GPU_CONV", conv_mode)
    source = make_small_rcnn(stages=(1, 2), heads=("mask", "keypoint"))
    images = make_random_images(SIZES)
    expected, model = detect_unbatched(source, images), nopad.from_torchvision(source, 32)
    actual = nopad.Detector(model, device=device)(images)
    assert actual[0]["masks"].device == device
    assert_same_detections(actual, expected)
    assert_same_detections(model.to(device)([image.to(device) for image in images]), expected)


@pytest.mark.parametrize("architecture", ["detr", "rt_detr_v2", "rf_detr"])
def test_transformer_detector_matches_transformers(device, architecture):
    from query_models import detect_with_transformers, make_processor, make_transformers_model

    source, processor = make_transformers_model(architecture), make_processor(architecture)
    images = make_random_images(SIZES)
    processor.do_rescale = False
    expected = detect_with_transformers(source, processor, images)
    model = nopad.from_transformers(source, processor)
    assert_same_detections(nopad.Detector(model, device=device)(images), expected)


@pytest.mark.parametrize("min_size", [20, 90])
def test_antialiased_uint8_resize_matches_cpu(device, min_size):
    from query_models import make_processor, make_transformers_model

    model = nopad.from_transformers(
        make_transformers_model("detr"), make_processor("detr"), min_size, 200
    )
    sizes = [(97, 131), (400, 333), (31, 17), (90, 120), (1, 2)]
    batch = nopad.ImageBatch.from_list(
        torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes
    )
    actual, expected = (
        nopad._C.PreparedImages(images, model.get_config(), False, torch.float32).pixels.values
        for images in (batch.to(device), batch)
    )
    torch.testing.assert_close(actual.cpu(), expected)


def test_fcos_losses_and_gradients_match_torchvision(device):
    source, images = (
        make_dense_model("fcos").double().train(),
        make_random_images(SIZES, torch.float64),
    )
    targets = make_random_targets(images, [2, 3])
    model = nopad.from_torchvision(deepcopy(source), 32).to(device)
    losses = model([image.to(device) for image in images], move_targets(targets, device))
    expected = compute_unbatched_losses(source, images, targets)
    torch.testing.assert_close(losses, expected, check_device=False, rtol=1e-6, atol=1e-9)
    for loss_dict in (losses, expected):
        sum(loss_dict.values()).backward()
    gradients = (
        {name: parameter.grad.cpu() for name, parameter in module.named_parameters()}
        for module in (model, source)
    )
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("architecture", ["detr", "rt_detr_v2", "d_fine"])
def test_transformer_losses_match_cpu(device, architecture):
    from query_models import make_processor, make_transformers_model

    noise = {} if architecture == "detr" else {"label_noise_ratio": 0.0, "box_noise_scale": 0.0}
    model = nopad.from_transformers(
        make_transformers_model(architecture, **noise), make_processor(architecture)
    ).train()
    images = make_random_images(SIZES)
    targets = make_random_targets(images, [2, 3])
    expected = deepcopy(model)(images, targets)
    losses = model.to(device)([image.to(device) for image in images], move_targets(targets, device))
    torch.testing.assert_close(losses, expected, check_device=False, rtol=1e-3, atol=1e-4)


def test_tf32_backbone_error_is_comparable_to_torch(device, set_tf32):
    set_tf32(cudnn=True, cublas=False)
    backbone, images = (
        make_small_rcnn("bottleneck", stages=(1, 2)).backbone,
        make_random_images(SIZES),
    )
    float64_features = [
        deepcopy(backbone).double()(image[None].double())["0"][0] for image in images
    ]
    gpu_images = [image.to(device) for image in images]
    actual = backbone.to(device)(nopad.ImageBatch.from_list(gpu_images))["0"]
    reference = [backbone(image[None])["0"][0] for image in gpu_images]
    actual_error, reference_error = [
        max(
            (a.cpu() - b).square().mean().sqrt().item()
            for a, b in zip(features, float64_features, strict=True)
        )
        for features in (actual, reference)
    ]
    # cuDNN may run the reference's small shapes in float32, so also allow TF32's rounding error.
    tf32_error = 2**-9 * float64_features[0].square().mean().sqrt()
    assert actual_error <= max(2 * reference_error, tf32_error)


def test_cli_trains_resumes_evaluates_and_detects_on_gpu(device, tmp_path):
    pytest.importorskip("pycocotools")
    initial_weights, run_directory = tmp_path / "start.safetensors", tmp_path / "run_directory"
    source = make_small_rcnn(norm=torch.nn.BatchNorm2d, stages=(1,), heads=("mask",))
    nopad.save(nopad.from_torchvision(source), initial_weights)
    data = data_flags(tmp_path, write_squares(tmp_path, 2))

    def run_on_gpu(*arguments):
        result = run_nopad(*arguments, "--device", device)
        assert result.returncode == 0, result.stderr
        return result.stdout

    options = ("--weights", initial_weights, "--val-annotations", data[-1], "--min-size", 40)
    options += ("--workers", 0, "--output", run_directory)
    run_on_gpu("train", *data, *options, "--epochs", 1)
    first_epoch_state = load_file(run_directory / "model.safetensors")
    assert "epoch 2/2" in run_on_gpu("train", *data, *options, "--epochs", 2, "--resume")
    optimizer = torch.load(run_directory / "checkpoint.pt", "cpu")["optimizer"]
    assert {int(state["step"]) for state in optimizer["state"].values()} == {2}
    key = "rpn.head.cls_logits.weight"
    assert not torch.equal(
        load_file(run_directory / "model.safetensors")[key], first_epoch_state[key]
    )

    model = ("--model", run_directory / "model.safetensors")
    assert "mask_AP" in run_on_gpu("evaluate", *model, *data)
    run_on_gpu("detect", *model, "--json", tmp_path / "gpu.json", tmp_path / "0.png")
    run_nopad("detect", *model, "--json", tmp_path / "cpu.json", tmp_path / "0.png")
    actual, expected = (
        [
            detection["score"]
            for detection in json.loads((tmp_path / name).read_text())[0]["detections"]
        ]
        for name in ("gpu.json", "cpu.json")
    )
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("offsets", [[0, 3, 6], [0, 2, 6]])
def test_attention_passes_opcheck(device, offsets):
    inputs = [torch.randn(6, 16).to(device).requires_grad_() for _ in range(3)]
    arguments = (*inputs, offsets, offsets, 2, None, None, [], 0.0)
    checks = ("test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(torch.ops.nopad.attention.default, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_attention_with_unequal_lengths_matches_float64(device, dtype):
    batches = [
        nopad.TokenBatch.from_list(torch.randn(n, 64).to(dtype) for n in (130, 201))
        for _ in range(3)
    ]
    float64_inputs = [batch.to(torch.float64) for batch in batches]
    gpu_inputs = [batch.to(device) for batch in batches]
    grad_output, results = torch.randn(331, 64), []
    for inputs in (gpu_inputs, float64_inputs):
        leaves = [batch.values.requires_grad_() for batch in inputs]
        output = nopad.ops.attention(*inputs, 2).values
        results.append(
            [
                tensor.cpu().double()
                for tensor in (output, *torch.autograd.grad(output, leaves, grad_output.to(output)))
            ]
        )
    torch.testing.assert_close(*results, rtol=0, atol=4 * torch.finfo(dtype).eps)
