"""Infers a detector's input range and channel order from the preprocessing in its graph."""

import json
from dataclasses import dataclass, replace

import numpy as np
import torch

from nopad import _C
from nopad._batches.image_batch import ImageBatch
from nopad._onnx.framework_defaults import FrameworkDefaults
from nopad._onnx.interpreter import Interpreter
from nopad._onnx.loader import Array
from nopad._onnx.views import View

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
# sqrt(255). A larger mean or std implies inputs in [0, 255], and a smaller one inputs in [0, 1].
_INPUT_RANGE_THRESHOLD = 16
_MAX_8_BIT_WHITE_LEVEL = 512  # A higher estimated value of white implies more than 8 bits.
# If max(scales) / min(scales) reaches this ratio, the layer is learned and not a normalization.
_MAX_SCALE_RATIO = 4
# Slopes are measured by finite differences around a uniform gray image.
_BASE_VALUE, _DELTA, _IMAGE_SIZE = 0.5, 0.25, 64


@dataclass(frozen=True)
class InputConvention:
    max_value: int  # The value of a white pixel, such as 1, 255 or 65535.
    channel_order: str
    assumptions: list[str]  # Which of "input_range" and "channel_order" had to be guessed.


@dataclass(frozen=True)
class _Preprocessing:
    """Channel `i` of the output is `scales[i] * input[order[i]] + biases[i]`."""

    order: list[int]
    scales: Array
    biases: Array
    is_complete: bool = True  # False if a non-affine step comes before the first learned layer.


def infer_input_convention(
    interpreter: Interpreter, defaults: FrameworkDefaults, *, is_framework_known: bool
) -> InputConvention:
    """Infer the input convention, if the layers after the preprocessing expect `defaults`."""
    preprocessing = _find_preprocessing(interpreter)
    max_value = _infer_max_value(preprocessing)
    is_bgr = len(preprocessing.order) in defaults.bgr_channel_counts
    if len(preprocessing.order) == 3 and max_value:
        # ImageNet's means differ enough to show which channel is red.
        mean = -preprocessing.biases / preprocessing.scales / max_value
        if np.allclose(mean, _IMAGENET_MEAN, atol=0.005):
            is_bgr = False
        elif np.allclose(mean, _IMAGENET_MEAN[::-1], atol=0.005):
            is_bgr = True
    if preprocessing.order in ([2, 1, 0], [2, 1, 0, 3]):
        is_bgr = not is_bgr
    assumptions, is_known = [], is_framework_known and preprocessing.is_complete
    if not is_known and not max_value:
        assumptions.append("input_range")
    if not is_known and interpreter.channel_count in (3, 4):
        assumptions.append("channel_order")
    return InputConvention(max_value or defaults.max_value, "bgr" if is_bgr else "rgb", assumptions)


def _infer_max_value(preprocessing: _Preprocessing) -> int | None:
    """Return the input value of a white pixel, or None if the graph does not rescale its input."""
    scales, biases = preprocessing.scales, preprocessing.biases
    if np.allclose(scales, 1) and np.allclose(biases, 0, atol=1e-6):
        return None
    mean, divisor = np.abs(biases / scales).max(), 1 / np.abs(scales).max()
    if max(mean, divisor) <= _INPUT_RANGE_THRESHOLD:
        return 1
    # White is about 2 * mean for `(x - mean) / std`, and equals the divisor for `x / divisor`.
    level = max(2 * mean, divisor)
    return 2 ** round(float(np.log2(level))) - 1 if level > _MAX_8_BIT_WHITE_LEVEL else 255


def _find_preprocessing(interpreter: Interpreter) -> _Preprocessing:
    """Return the affine function that the graph applies before its first learned convolution."""
    channel_count = interpreter.channel_count
    preprocessing = _Preprocessing(
        list(range(channel_count)), np.ones(channel_count), np.zeros(channel_count)
    )
    for node in interpreter.file.nodes:
        if node.op != "Conv" or not isinstance(interpreter.values.get(node.outputs[0]), View):
            continue
        preprocessing = _fit_affine_prefix(interpreter, node.inputs[0]) or preprocessing
        weight = interpreter.values[node.inputs[1]]
        # Some exporters write the preprocessing as a 1x1 convolution of the input's channels.
        is_pointwise = (weight.shape[0], *weight.shape[2:]) == (channel_count, 1, 1)
        if not is_pointwise or not preprocessing.is_complete:
            break
    return preprocessing


def _fit_affine_prefix(interpreter: Interpreter, name: str) -> _Preprocessing | None:
    """Fit the last value that is affine in the input, on the path to the value `name`."""
    is_complete = True
    while isinstance(view := interpreter.values.get(name), View):
        if interpreter.graph.nodes[view.node].is_ragged and (fit := _fit_affine(interpreter, view)):
            return replace(fit, is_complete=is_complete)
        producer = interpreter.file.producers.get(name)
        inputs = producer.inputs if producer else []
        name = next((key for key in inputs if isinstance(interpreter.values.get(key), View)), "")
        is_complete = False
    return None


def _fit_affine(interpreter: Interpreter, view: View) -> _Preprocessing | None:
    """Fit each channel of `view` as an affine function of one input channel, or return None."""
    channel_count = interpreter.channel_count
    colors = _BASE_VALUE + _DELTA * np.vstack(
        [np.zeros(channel_count), np.eye(channel_count), -np.ones(channel_count)]
    )
    base, *incremented, decremented = _run_on_uniform_images(interpreter, view, colors)
    jacobian = (np.array(incremented) - base).T / _DELTA  # [view channels, input channels]
    input_channels, scales = np.abs(jacobian).argmax(1), jacobian.sum(1)
    is_affine = (
        (np.count_nonzero(jacobian, axis=1) == 1).all()
        and np.allclose((base - decremented) / _DELTA, scales, rtol=0.01, atol=0)
        and np.abs(scales).max() < _MAX_SCALE_RATIO * np.abs(scales).min()
    )
    # A space-to-depth stem repeats each channel, so only its first occurrence is used.
    indices = np.sort(np.unique(input_channels, return_index=True)[1])
    drops_alpha = channel_count == 4 and set(input_channels.tolist()) == {0, 1, 2}
    if not is_affine or not (drops_alpha or len(indices) == channel_count):
        return None
    biases = base - _BASE_VALUE * scales
    return _Preprocessing(input_channels[indices].tolist(), scales[indices], biases[indices])


def _run_on_uniform_images(interpreter: Interpreter, view: View, colors: Array) -> Array:
    """Return the center pixel of `view` for an image of each of `colors` [images, channels]."""
    node = interpreter.graph.materialize(view)
    graph, weights = interpreter.graph.extract_subgraph([("pixels", node)])
    pixels, program = [], None
    for color in torch.from_numpy(colors).float():
        image = ImageBatch(color.repeat(_IMAGE_SIZE**2, 1), [(_IMAGE_SIZE, _IMAGE_SIZE)])
        program = program or _C.Program(json.dumps(graph.to_json()), [image], weights)
        (features,) = program([image], [weights[key] for key in program.weight_keys()])
        assert isinstance(features, ImageBatch)
        height, width = features.sizes[0]
        pixels.append(features.values[height // 2 * width + width // 2].double().numpy())
    return np.array(pixels)
