"""Tests that kernel launches and host synchronizations do not grow with the batch size."""

from pathlib import Path

import pytest
import torch
from torch import nn

import nopad
from families import FAMILIES, make_ragged_batch, make_wrapped_model
from gpu_costs import GpuCosts
from roi_inputs import make_random_batch

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:transformers scrambles")]


def assert_counts_do_not_grow(function, device):
    """Assert that `function(images, targets)` launches and syncs no more for 16 images than 2."""
    costs = []
    for batch_size in (2, 2, 16):  # the first call is a warm-up, which traces the model
        batch = make_ragged_batch(batch_size, device)
        with GpuCosts() as cost:
            function(*batch)
        costs.append(cost)
    _, small_batch, large_batch = costs
    assert small_batch.launches.total() > 20
    assert large_batch.launches - small_batch.launches == {}
    assert large_batch.syncs - small_batch.syncs == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_training_step_launch_and_sync_counts_are_constant(device, family):
    model = make_wrapped_model(family).to(device).train()

    def run_step(images, targets):
        model.zero_grad()
        sum(model(images, targets).values()).backward()

    assert_counts_do_not_grow(run_step, device)


@pytest.mark.parametrize("family", FAMILIES)
def test_detector_launch_and_sync_counts_are_constant(device, family):
    detector = nopad.Detector(make_wrapped_model(family), device=device)
    assert_counts_do_not_grow(lambda images, _: detector(images), device)


def test_detector_launch_and_sync_counts_are_constant_with_host_inputs_and_outputs(device):
    detector = nopad.Detector(make_wrapped_model("rcnn"), device=device).native

    def detect(images, _):
        assert all(detector.detect([image.permute(1, 2, 0).contiguous() for image in images]))

    assert_counts_do_not_grow(detect, "cpu")


def test_bfloat16_training_step_launch_and_sync_counts_are_constant(device):
    model = make_wrapped_model("detr").to(device).train()

    def run_step(images, targets):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            losses = model(images, targets)
        sum(losses.values()).backward()

    assert_counts_do_not_grow(run_step, device)


def test_frozen_batch_norms_are_folded_with_foreach_ops(device):
    model = make_wrapped_model("rcnn").to(device).train()
    with GpuCosts() as costs:
        model(*make_ragged_batch(2, device))
    assert (costs.launches["aten.rsqrt"], costs.launches["aten._foreach_rsqrt"]) == (0, 1)


def get_launched_gemm_ops(function):
    with GpuCosts() as costs:
        function()
    return {name for name in ("convolution", "mm", "addmm") if costs.launches[f"aten.{name}"]}


@pytest.mark.parametrize("cudnn_tf32", [True, False])
@pytest.mark.parametrize("cublas_tf32", [True, False])
def test_tf32_flags_select_cudnn_or_cublas_for_conv_and_linear(
    device, set_tf32, cudnn_tf32, cublas_tf32
):
    set_tf32(cudnn_tf32, cublas_tf32)
    batch, layer = make_random_batch([(5, 7), (6, 3)], 8, device), nn.Conv2d(8, 8, 1).to(device)
    expected_op = "addmm" if cudnn_tf32 == cublas_tf32 else "convolution"
    assert get_launched_gemm_ops(lambda: layer(batch)) == {expected_op}
    assert get_launched_gemm_ops(lambda: layer.bfloat16()(batch.to(torch.bfloat16))) == {"addmm"}

    # The box head's four linear layers use cuBLAS, although they are lowered to convolutions.
    model = make_wrapped_model("rcnn").to(device).eval()
    with GpuCosts() as costs:
        model(make_ragged_batch(2, device)[0])
    gemm_count = costs.launches["aten.mm"] + costs.launches["aten.addmm"]
    if cudnn_tf32 == cublas_tf32:
        assert gemm_count > 4
    else:
        assert gemm_count == 4


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_yolo_detector_has_constant_launch_count_and_matches_cpu(device, task):
    file = Path(__file__).parents[1] / f"fixtures/version_3_yolo_{task}.safetensors"
    detector = nopad.Detector(file, device=device, score_threshold=0.3)
    assert_counts_do_not_grow(lambda images, _: detector(images, score_threshold=0), device)
    images, _ = make_ragged_batch(2, "cpu")
    actual = [{key: value.cpu() for key, value in result.items()} for result in detector(images)]
    assert all(len(result["scores"]) for result in actual)
    torch.testing.assert_close(
        actual, nopad.Detector(file, score_threshold=0.3)(images), rtol=0, atol=1e-3
    )


def test_yolo_training_step_has_constant_launch_count_and_matches_cpu(device):
    model = nopad.load(Path(__file__).parents[1] / "fixtures/version_3_yolo_detect.safetensors")

    def run_step(images, targets):
        model.zero_grad()
        valid_labels = torch.arange(99, device=images[0].device) % 2
        losses = model(
            images,
            [target | {"labels": valid_labels[: len(target["labels"])]} for target in targets],
        )
        sum(losses.values()).backward()
        return losses

    images, targets = make_ragged_batch(2, "cpu")
    expected = run_step(images, targets)
    model.to(device)
    actual = run_step(
        [image.to(device) for image in images],
        [{key: value.to(device) for key, value in target.items()} for target in targets],
    )
    torch.testing.assert_close(
        {key: loss.cpu() for key, loss in actual.items()}, expected, rtol=1e-3, atol=0
    )
    assert_counts_do_not_grow(run_step, device)
