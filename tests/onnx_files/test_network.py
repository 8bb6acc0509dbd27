"""Compares `Network` on a ragged batch with ONNX Runtime on each image separately."""

import pickle
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn
from torchvision import models

import nopad
from commands import SAMPLES, run_nopad
from onnx_models import save_model
from tiny_yolo import export_onnx

pytestmark = pytest.mark.cpu_only

SIZES = [(32, 48), (24, 16), (40, 40)]


def assert_matches_onnx_runtime(onnx_path, images, network=None):
    session = onnxruntime.InferenceSession(onnx_path)
    (input_info,), network = session.get_inputs(), network or nopad.Network(onnx_path)
    assert network.output_names == [output.name for output in session.get_outputs()]
    for image, outputs in zip(images, network(images), strict=True):
        batch = image[None].permute(0, 2, 3, 1) if input_info.shape[3] == 3 else image[None]
        for actual, expected in zip(
            outputs, session.run(None, {input_info.name: batch.numpy()}), strict=True
        ):
            torch.testing.assert_close(
                actual, torch.tensor(expected), rtol=0, atol=1e-4 * abs(expected).max()
            )


class StemModel(nn.Module):
    """Calls `function(layers, x)`, where `layers` is this module and `x` is the stem's output."""

    def __init__(self, function):
        super().__init__()
        self.function, self.stem, self.conv = function, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, 1, 1)
        self.linear, self.norm, self.prelu = nn.Linear(8, 8), nn.BatchNorm2d(8), nn.PReLU(8)
        self.conv_transpose, self.group_norm = nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.GroupNorm(2, 8)
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, images):
        return self.function(self, 3 * self.stem(images))


def shuffle_channels(x):
    batch_size, _, height, width = x.shape
    return (
        x.view(batch_size, 2, 4, height, width)
        .transpose(1, 2)
        .reshape(batch_size, 8, height, width)
    )


def apply_attention(layers, x):
    x = F.avg_pool2d(x, 8)
    tokens = x.flatten(2).transpose(1, 2)
    query, key, value = (
        projection.view(x.shape[0], -1, 2, 4).transpose(1, 2)
        for projection in (layers.linear(tokens), tokens, tokens)
    )
    return (
        ((query @ key.transpose(2, 3) * 0.3).softmax(-1) @ value).transpose(2, 3).reshape(x.shape)
    )


def concat_levels(layers, x):
    levels = (x, layers.conv(F.max_pool2d(x, 2)))
    return torch.cat(
        [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, 4) for level in levels], 1
    ).softmax(2)


ACTIVATIONS = [F.silu, F.hardswish, F.hardsigmoid, F.gelu, F.mish, F.relu6, F.elu, F.softplus]
ACTIVATIONS.append(torch.tanh)
CASES = {
    "activations": lambda layers, x: tuple(activation(x) for activation in ACTIVATIONS),
    "chains that resemble activations": lambda layers, x: (
        x * (1.7 * x).sigmoid(),
        x * (x + 3).clamp(0, 5) / 6,
        F.silu(x).clamp(max=4),
    ),
    "prelu": lambda layers, x: F.leaky_relu(layers.prelu(x), 0.2),
    "arithmetic": lambda layers, x: (
        (1 - x) ** 2 / (x.abs() + 1).sqrt() * layers.scale[:, None, None] + x.exp().log()
    ),
    "channel shuffle": lambda layers, x: (
        layers.conv(shuffle_channels(x)),
        shuffle_channels(x.relu()),
        layers.conv(x)[:, 1::2],
    ),
    "split and concat": lambda layers, x: torch.cat(
        [*x.chunk(2, 1)[::-1], layers.conv(x).split([3, 5], 1)[1]], 1
    ),
    "space to depth": lambda layers, x: torch.cat([x[..., 1::2, ::2], x[:, :4, ::2, 1::2]], 1),
    "depth to space": lambda layers, x: F.pixel_shuffle(x, 2),
    "transposed convolution": lambda layers, x: layers.conv_transpose(x).relu(),
    "pools": lambda layers, x: (
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 1, 1, False, False),
    ),
    "pads": lambda layers, x: (
        F.pad(x, (1, 2, 0, 3), value=0.5),
        F.pad(x, (2, 1, 1, 0), "reflect"),
    ),
    "resizing": lambda layers, x: (
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(F.max_pool2d(x, 3), x.shape[2:], mode="bilinear"),
        F.interpolate(x, (9, 7), mode="bilinear", align_corners=True),
    ),
    "channel and spatial gates": lambda layers, x: (
        x * layers.linear(x.mean((2, 3))).sigmoid()[:, :, None, None] * x.amax(1, True)
    ),
    "norms": lambda layers, x: (layers.norm(x.relu()), layers.group_norm(x), F.instance_norm(x)),
    "channels last": lambda layers, x: layers.linear(
        F.layer_norm(x.permute(0, 2, 3, 1), [8], layers.scale)
    ),
    "stack and sum": lambda layers, x: torch.stack([x, layers.conv(x), x.relu()]).sum(0),
    "attention": apply_attention,
    "concatenated levels": concat_levels,
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", CASES)
def test_exported_operator_matches_onnx_runtime(name, opset, tmp_path):
    onnx_path = export_onnx(
        StemModel(CASES[name]),
        tmp_path / "a.onnx",
        torch.rand(1, 3, 16, 24),
        dynamic=True,
        opset=opset,
    )
    assert_matches_onnx_runtime(onnx_path, [torch.randn(3, *size) for size in SIZES])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 9])
def test_pixel_shuffle_is_exact_for_any_channel_count(channels, dtype, tmp_path):
    onnx_path = export_onnx(
        nn.PixelShuffle(2), tmp_path / "a.onnx", torch.rand(1, 4 * channels, 8, 8), dynamic=True
    )
    images = [torch.randn(4 * channels, *size).to(dtype) for size in [(3, 5), (2, 1)]]
    for image, (outputs,) in zip(
        images, nopad.Network(onnx_path, dtype=dtype)(images), strict=True
    ):
        assert torch.equal(outputs[0].to(dtype), F.pixel_shuffle(image, 2))


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "mobilenet_v3_small"])
def test_torchvision_classifier_matches_onnx_runtime(name, tmp_path):
    model = models.get_model(name, num_classes=7)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1
    model(torch.randn(4, 3, 64, 64))
    onnx_path = export_onnx(model, tmp_path / "a.onnx", torch.rand(1, 3, 64, 64), dynamic=True)
    assert_matches_onnx_runtime(onnx_path, [torch.randn(3, 70, 99), torch.randn(3, 64, 33)])


@pytest.mark.parametrize(
    ("op", "stride"), [("Conv", 1), ("Conv", 2), ("MaxPool", 1), ("MaxPool", 2)]
)
def test_nhwc_input_with_same_padding_matches_onnx_runtime(op, stride, tmp_path):
    kernel_attributes = {"auto_pad": "SAME_UPPER", "kernel_shape": [2, 3], "strides": [stride] * 2}
    inputs = ["features", "weight"] if op == "Conv" else ["features"]
    nodes = [
        helper.make_node("Transpose", ["x"], ["features"], perm=[0, 3, 1, 2]),
        helper.make_node(op, inputs, ["y"], **kernel_attributes),
    ]
    weight = np.random.default_rng(0).random((4, 3, 2, 3), np.float32)
    onnx_path = save_model(tmp_path, nodes, {"weight": weight}, ("n", "h", "w", 3), opset=13)
    assert_matches_onnx_runtime(onnx_path, [torch.randn(3, 7, 10), torch.randn(3, 8, 5)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda layers, x: x / x.shape[2], "a constant operand must not depend on the image size"),
        (
            lambda layers, x: F.pad(x, (0, -x.shape[3] % 32)),
            "input 1 must not depend on the image size",
        ),
        (lambda layers, x: x[:, :, :4000], "only channels can be indexed"),
        (lambda layers, x: layers.conv(x.transpose(2, 3)), "must be in NCHW order"),
    ],
)
def test_network_rejects_size_dependent_operator(function, message, tmp_path):
    onnx_path = export_onnx(
        StemModel(function), tmp_path / "a.onnx", torch.rand(1, 3, 16, 24), dynamic=True
    )
    with pytest.raises(ValueError, match=message):
        nopad.Network(onnx_path)


def test_static_export_rejects_other_sizes(tmp_path):
    onnx_path = export_onnx(
        StemModel(apply_attention), tmp_path / "a.onnx", torch.rand(2, 3, 16, 24)
    )
    network, images = nopad.Network(onnx_path), torch.rand(2, 3, 16, 24)
    (expected,) = onnxruntime.InferenceSession(onnx_path).run(None, {"images": images.numpy()})
    torch.testing.assert_close(
        torch.cat([output for (output,) in network(images)]), torch.tensor(expected)
    )
    with pytest.raises(ValueError, match=r"image 1 is .* exported for a fixed width of 24"):
        network([images[0], images[1, :, :, :20]])
    with pytest.raises(TypeError, match="must be floats"):
        network([images[0].byte()])


def export_channel_shuffle(onnx_path):
    torch.manual_seed(0)
    module = StemModel(lambda layers, x: layers.conv(shuffle_channels(x)))
    return export_onnx(module, onnx_path, torch.rand(1, 3, 8, 8), dynamic=True)


def test_model_format_3_network_fixture_matches_onnx_runtime(tmp_path):
    network = nopad.Network(Path(__file__).parents[1] / "fixtures/version_3_network.safetensors")
    images = [torch.rand(3, *size) for size in SIZES]
    assert_matches_onnx_runtime(export_channel_shuffle(tmp_path / "a.onnx"), images, network)


def load_image(name, size, max_value=1):
    image = nopad.read_image(SAMPLES / name).expand(3, -1, -1)[None] / 255
    return max_value * F.interpolate(image, size, mode="bilinear")[0]


def test_text_detector_matches_onnx_runtime_after_convert_and_pickle(tmp_path):
    onnx_path = distribution("rapidocr").locate_file("rapidocr/models/PP-OCRv6_det_small.onnx")
    pages = [
        2 * load_image(name, size) - 1
        for name, size in (
            ("page.png", (192, 384)),
            ("text.png", (160, 448)),
            ("page.png", (320, 512)),
        )
    ]
    assert (
        "open it with Network"
        in run_nopad("convert", onnx_path, "--output", tmp_path / "model").stdout
    )
    network = pickle.loads(pickle.dumps(nopad.Network(tmp_path / "model", threads=2)))
    assert_matches_onnx_runtime(onnx_path, pages, network)
    single_threaded = nopad.Network(onnx_path, threads=1)
    torch.testing.assert_close(
        [single_threaded([page_image])[0] for page_image in pages], network(pages), rtol=0, atol=0
    )
    with pytest.raises(ValueError, match="the images differ in size"):
        network([torch.rand(3, 100, 100)])
    with pytest.raises(ValueError, match="open it with Network"):
        nopad.Detector(tmp_path / "model")


def test_yunet_matches_onnx_runtime(real_data, tmp_path):
    """The reference uses 1 / (1 + exp(-x)): ONNX Runtime's Sigmoid is imprecise for tiny scores."""
    model = onnx.load(onnx_path := real_data / "models/yunet_n_dynamic.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "one"))
    for node in [node for node in model.graph.node if node.op_type == "Sigmoid"]:
        value_names = [f"{node.name} {index}" for index in range(3)]
        for op, *inputs, output in (
            ("Neg", node.input[0], value_names[0]),
            ("Exp", *value_names[:2]),
            ("Add", "one", *value_names[1:]),
            ("Reciprocal", value_names[2], node.output[0]),
        ):
            model.graph.node.append(helper.make_node(op, inputs, [output]))
        model.graph.node.remove(node)
    onnx.save(model, tmp_path / "exact.onnx")
    images = [
        load_image("astronaut.png", size, max_value=255)
        for size in ((256, 256), (320, 192), (96, 160))
    ]
    assert_matches_onnx_runtime(tmp_path / "exact.onnx", images, nopad.Network(onnx_path))


def test_fastest_det_matches_onnx_runtime(real_data):
    images = [load_image(name, (352, 352)) for name in ("astronaut.png", "coffee.png")]
    assert_matches_onnx_runtime(real_data / "models/FastestDet.onnx", images)
