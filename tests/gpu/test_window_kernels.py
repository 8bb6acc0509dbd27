"""Tests the layers that `Detector` and `Network` run with nopad's own CUDA kernels."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import nopad
from families import make_ragged_batch, make_wrapped_model
from gpu_costs import GpuCosts
from packed_conv import compute_relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

aten = torch.ops.aten
SIZES = [(24, 36), (4, 4), (44, 8)]
# The options of each reduced precision, and the unit roundoff of its activations.
REDUCED_PRECISIONS = {
    "fast": ({"precision": "fast"}, 2**-8),
    "float16": ({"dtype": torch.float16}, 2**-11),
    "bfloat16": ({"dtype": torch.bfloat16}, 2**-8),
}


class YoloBlocks(nn.Module):
    """A stem, a C2f block, a depthwise layer, pyramid pooling, a neck and a head."""

    LAYER_COUNT = 12

    def __init__(self):
        super().__init__()
        self.stem, self.split = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 48, 1)
        self.bottleneck, self.merge = nn.Conv2d(24, 24, 3, 1, 1), nn.Conv2d(72, 40, 3, 2, 1)
        self.depthwise = nn.Conv2d(40, 40, 3, 1, 1, groups=40)
        self.project, self.neck = nn.Conv2d(120, 72, 1), nn.Conv2d(88, 20, 3, 1, 1)
        self.reduce, self.head = nn.Conv2d(20, 16, 1), nn.Conv2d(16, 5, 1)

    def forward(self, x):
        fine = F.silu(self.stem(x))
        left, right = F.silu(self.split(fine)).chunk(2, 1)
        x = torch.cat([left, right, right + F.silu(self.bottleneck(right))], 1)
        x = self.depthwise(F.silu(self.merge(x))).relu()
        x = self.project(torch.cat([x, F.max_pool2d(x, 3, 1, 1), F.max_pool2d(x, 5, 1, 2)], 1))
        x = self.neck(torch.cat([F.interpolate(x, scale_factor=2), fine], 1))
        return self.head(self.reduce(x.relu()).relu())


@pytest.fixture(scope="module")
def exported_blocks(tmp_path_factory):
    torch.manual_seed(0)
    module, path = YoloBlocks().eval(), tmp_path_factory.mktemp("blocks") / "blocks.onnx"
    for parameter in module.parameters():
        if parameter.dim() == 4:
            nn.init.kaiming_normal_(parameter)
    axes = {"images": {2: "height", 3: "width"}}
    example = (torch.rand(1, 3, 32, 32),)
    with _disable_current_modes():  # The exporter cannot trace under the mock GPU's mode.
        torch.onnx.export(
            module, example, path, input_names=["images"], dynamic_axes=axes, dynamo=False
        )
    return module.double(), path


def run_network(network, images):
    return [output[0].cpu() for (output,) in network(images)]


@pytest.mark.parametrize("precision", REDUCED_PRECISIONS)
def test_reduced_precision_matches_float64_and_is_batch_invariant(
    device, exported_blocks, precision
):
    (module, path), (options, roundoff) = exported_blocks, REDUCED_PRECISIONS[precision]
    network = nopad.Network(path, device=device, **options)
    images = [torch.rand(3, *size) for size in SIZES]
    for image, actual in zip(images, run_network(network, images), strict=True):
        expected = module(image[None].double())[0].detach()
        assert compute_relative_error(actual, expected) < roundoff * YoloBlocks.LAYER_COUNT**0.5
        assert torch.equal(run_network(network, [image])[0], actual)


def test_fast_precision_launches_one_kernel_for_each_layer(device, exported_blocks):
    network = nopad.Network(exported_blocks[1], device=device, precision="fast")
    batch = nopad.ImageBatch.from_list(torch.rand(3, *size) for size in SIZES).to(device)
    with GpuCosts() as costs:
        network(batch)
    assert costs.launches == {
        "nopad.sliding_window_into": YoloBlocks.LAYER_COUNT,
        "aten._to_copy": len(SIZES),  # `Network` copies each image's output to a dense tensor.
    }


def test_environment_variable_selects_cudnn(device, exported_blocks, monkeypatch):
    monkeypatch.setenv("NOPAD_GPU_CONV", "halo_tiles")
    network = nopad.Network(exported_blocks[1], device=device, precision="fast")
    with GpuCosts() as costs:
        network([torch.rand(3, *size) for size in SIZES])
    assert costs.launches["nopad.sliding_window_into"] == 3  # the pools and the upsampling


def test_fast_yolo_scores_are_close_to_exact_and_batch_invariant(device):
    file = Path(__file__).parents[1] / "fixtures/version_3_yolo_detect.safetensors"
    detector = nopad.Detector(file, device=device, precision="fast", score_threshold=0)
    images, _ = make_ragged_batch(2, "cpu")
    results = detector(images)
    torch.testing.assert_close(detector(images[1:]), results[1:], rtol=0, atol=0)
    exact_results = nopad.Detector(file, score_threshold=0)(images)
    for actual, expected in zip(results, exact_results, strict=True):
        assert actual["scores"][0].item() == pytest.approx(expected["scores"][0].item(), abs=0.02)


class Tf32Recorder(TorchDispatchMode):
    """Records whether each float32 convolution and fused linear layer would use TF32 if allowed."""

    def __init__(self):
        super().__init__()
        self.allows_tf32 = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is aten._convolution:
            self.allows_tf32.append(args[-1])
        elif function.overloadpacket in (aten.convolution, aten.addmm):
            self.allows_tf32.append(True)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["rcnn", "detr"])
def test_exact_detector_ignores_tf32_flags(device, set_tf32, family):
    detector = nopad.Detector(make_wrapped_model(family), device=device, score_threshold=0)
    images, _ = make_ragged_batch(2, device)
    expected = detector(images)
    set_tf32(cudnn=True, cublas=True)
    with Tf32Recorder() as recorder:
        actual = detector(images)
    assert set(recorder.allows_tf32) == {False}
    for results in zip(actual, expected, strict=True):
        torch.testing.assert_close(*(result["scores"] for result in results), rtol=0, atol=1e-5)
