"""Tests finding constants and kernel sizes that depend on a static export's input size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nopad._onnx.heads import find_head_convs
from nopad._onnx.interpreter import Interpreter
from nopad._onnx.loader import read_onnx
from nopad._onnx.size_dependence import find_size_dependence
from tiny_yolo import export_onnx, export_tiny_yolo

pytestmark = pytest.mark.cpu_only

HEIGHT, WIDTH, CHANNELS = 8, 32, 64  # the shape of the stem's output
AREA = HEIGHT * WIDTH


class StemModel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.stem = function, nn.Conv2d(3, CHANNELS, 2, 2)

    def forward(self, images):
        return self.function(self.stem(images / 255))


def find_function_dependence(function, directory, **options):
    example_input = torch.rand(1, 3, 2 * HEIGHT, 2 * WIDTH)
    onnx_file = read_onnx(
        export_onnx(StemModel(function), directory / "block.onnx", example_input, **options)
    )
    interpreter = Interpreter(onnx_file, (64, 64))
    return find_size_dependence(interpreter, [v.node for v in interpreter.lower(onnx_file.outputs)])


def apply_attention(features, query_scale=1.0, score_scale=1.0):
    tokens = features.flatten(2).transpose(1, 2)
    return ((tokens * query_scale) @ tokens.transpose(1, 2) * score_scale).softmax(2) @ tokens


def global_average_pool(features):
    return features.mean((2, 3), keepdim=True)


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda x: x / x.shape[2], "(Div) has the constant 8, which is the height"),
        (lambda x: x * (1 / WIDTH), "the reciprocal of the width"),
        (lambda x: x / (AREA - 1), "the area minus 1"),
        (lambda x: x * AREA**-0.5, "the reciprocal of the"),
        (lambda x: x * torch.full((CHANNELS, 1, 1), 1 / AREA), "the reciprocal of the area"),
        (lambda x: x + global_average_pool(x * x) * (AREA / (AREA - 1)), "Bessel's correction"),
        (lambda x: x / (CHANNELS * AREA), "the element count"),
        (lambda x: x * (x.sum((2, 3), keepdim=True) * (3.7 / AREA)), "sums over all pixels"),
        (lambda x: apply_attention(x, score_scale=1 / AREA), "the reciprocal of the area"),
        (lambda x: F.adaptive_avg_pool2d(x, (2, 2)), "(AveragePool) has a kernel of 16"),
        (
            lambda x: F.adaptive_avg_pool2d(x, (1, 2)),
            "(AveragePool) outputs a feature map of size [1, 2]",
        ),
        (lambda x: F.interpolate(x, (11, 13)), "resizes to the fixed size [11, 13]"),
    ],
)
def test_size_dependence_is_found_in_static_export(function, expected_message, tmp_path):
    assert expected_message in find_function_dependence(function, tmp_path)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 * x - 0.25,
        lambda x: x * global_average_pool(x).sigmoid(),
        lambda x: x.clamp(max=HEIGHT),
        lambda x: F.max_pool2d(F.max_pool2d(x, 2), 5, 1, 2),
        lambda x: F.interpolate(x, (2 * HEIGHT, 2 * WIDTH)),
        # The square root of the head dimension equals the height.
        lambda x: apply_attention(x, query_scale=CHANNELS**-0.5),
        lambda x: apply_attention(x, score_scale=CHANNELS**-0.5),
    ],
)
def test_constant_unrelated_to_size_is_not_size_dependent(function, tmp_path):
    assert find_function_dependence(function, tmp_path) is None


def test_dynamic_export_is_not_size_dependent(tmp_path):
    assert find_function_dependence(lambda x: x / 32, tmp_path, dynamic=True) is None


def find_detector_dependence(path):
    interpreter = Interpreter(onnx_file := read_onnx(path), (640, 640))
    views = interpreter.lower(find_head_convs(onnx_file)[0])
    return find_size_dependence(interpreter, [view.node for view in views])


def test_tiny_yolo_with_attention_is_not_size_dependent(tmp_path):
    assert find_detector_dependence(export_tiny_yolo(tmp_path / "yolo.onnx")) is None


@pytest.mark.parametrize("name", ["yolov5n", "yolox_nano", "nanodet_m", "picodet_s_320"])
def test_real_model_is_not_size_dependent(real_data, name):
    assert find_detector_dependence(real_data / f"models/{name}.onnx") is None
