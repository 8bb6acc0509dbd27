"""The small models in other runtimes, from uint8 pixels to boxes."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import cv2
import ncnn
import numpy as np
from numpy.typing import NDArray

from harness import Size, make_onnx_session
from small_exports import TEXT_DETECTOR, YOLOX, make_static_model

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # disables telemetry
import openvino  # noqa: E402

Array = NDArray[Any]
# Maps a padded uint8 image [H, W, 3], or a float page [3, H, W], to the model's first output.
Runner = Callable[[Array], Array]

CORE = openvino.Core()
_PAD_COLOR, _SCORE_THRESHOLD = (114,) * 3, 0.25


def make_openvino_runners(
    name: str, path: Path, size: Size, config: dict[str, object]
) -> list[Runner]:
    return compile_openvino_runners(name, CORE.read_model(make_static_model(path, *size)), config)


def add_openvino_preprocessing(name: str, model: openvino.Model) -> openvino.Model:
    """Return `model` with a uint8 NHWC input, which it scales and transposes itself."""
    pipeline = openvino.preprocess.PrePostProcessor(model)
    pipeline.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    pipeline.input().model().set_layout(openvino.Layout("NCHW"))
    scaling = pipeline.input().preprocess().convert_element_type(openvino.Type.f32)
    if name != YOLOX:
        scaling.scale(255.0)
    return pipeline.build()


def compile_openvino_runners(
    name: str, model: openvino.Model, config: dict[str, object]
) -> list[Runner]:
    """Return a runner for each stream. Scaling and transposition are compiled into the model."""
    if name != TEXT_DETECTOR:
        model = add_openvino_preprocessing(name, model)
    compiled = CORE.compile_model(model, "CPU", config | {"ENABLE_CPU_PINNING": False})

    def make_runner(request: openvino.InferRequest) -> Runner:
        return lambda padded: request.infer(padded[None], share_inputs=True, share_outputs=True)[0]

    return [
        make_runner(compiled.create_infer_request())
        for _ in range(compiled.get_property("NUM_STREAMS"))
    ]


def make_onnx_runtime_runner(name: str, path: Path, size: Size, thread_count: int) -> Runner:
    session = make_onnx_session(make_static_model(path, *size), thread_count)
    input_name, scale = session.get_inputs()[0].name, 1 if name == YOLOX else 1 / 255

    def run_session(padded: Array) -> Array:
        blob = padded[None] if name == TEXT_DETECTOR else cv2.dnn.blobFromImage(padded, scale)
        return np.asarray(session.run(None, {input_name: blob})[0])

    return run_session


def make_ncnn_runner(name: str, path: Path, size: Size, thread_count: int) -> Runner:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.openmp_blocktime = thread_count, 1
    converter = str(distribution("pnnx").locate_file("pnnx/pnnx"))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.onnx").write_bytes(make_static_model(path, *size))
        command = [converter, "model.onnx", f"inputshape=[1,3,{size[0]},{size[1]}]", "fp16=0"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        if net.load_param(f"{directory}/model.ncnn.param") != 0:
            raise NotImplementedError(f"ncnn lacks an operator of {name}")
        net.load_model(f"{directory}/model.ncnn.bin")

    def run_network(padded: Array) -> Array:
        if name == TEXT_DETECTOR:
            pixels = ncnn.Mat(padded)
        else:
            pixels = ncnn.Mat.from_pixels(padded, ncnn.Mat.PixelType.PIXEL_RGB, *size[::-1])
        if name not in (TEXT_DETECTOR, YOLOX):
            pixels.substract_mean_normalize([], [1 / 255] * 3)
        with net.create_extractor() as extractor:
            extractor.input("in0", pixels)
            return np.array(extractor.extract("out0")[1])[None]

    return run_network


def compute_padded_size(name: str, image: Array, is_square: bool) -> Size:
    if name == TEXT_DETECTOR:
        return image.shape[1:]
    height, width = _compute_resized_size(name, image)
    return (max(height, width),) * 2 if is_square else (height + -height % 32, width + -width % 32)


def _compute_resized_size(name: str, image: Array) -> Size:
    height, width = image.shape[:2]
    if name == YOLOX:
        scale = 416 / max(height, width)
        return int(height * scale), int(width * scale)
    scale = 640 / max(height, width)
    return round(height * scale), round(width * scale)


@cache
def _make_yolox_grid(size: Size) -> Array:
    return np.array(
        [
            (x, y, stride)
            for stride in (8, 16, 32)
            for y, x in np.ndindex(size[0] // stride, size[1] // stride)
        ],
        np.float32,
    )


def detect_objects(name: str, run: Runner, image: Array, size: Size) -> Array:
    """Return rows of (x1, y1, x2, y2, score, label), or the text detector's probability map."""
    if name == TEXT_DETECTOR:
        return run(image)
    height, width = _compute_resized_size(name, image)
    scale, pad_y, pad_x = height / image.shape[0], size[0] - height, size[1] - width
    top, left = (0, 0) if name == YOLOX else (pad_y // 2, pad_x // 2)
    if scale != 1:
        image = cv2.resize(image, (width, height))
    if pad_y or pad_x:
        image = cv2.copyMakeBorder(
            image, top, pad_y - top, left, pad_x - left, cv2.BORDER_CONSTANT, value=_PAD_COLOR
        )
    output = run(image)[0]
    if output.shape[1] == 6:  # an end-to-end head, which needs no NMS
        rows = output[output[:, 4] > _SCORE_THRESHOLD]
    else:
        rows = _decode_and_nms(name, output, size)
    rows[:, :4] = (rows[:, :4] - [left, top] * 2) / scale
    return np.asarray(rows)


def _decode_and_nms(name: str, output: Array, size: Size) -> Array:
    if name == YOLOX:
        is_candidate = output[:, 4] > _SCORE_THRESHOLD
        rows, grid = output[is_candidate], _make_yolox_grid(size)[is_candidate]
        boxes = np.c_[rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4])] * grid[:, 2:]
        scores = rows[:, 4:5] * rows[:, 5:]
    else:
        rows = output[:, output[4:].max(0) > _SCORE_THRESHOLD].T
        boxes, scores = rows[:, :4], rows[:, 4:]
    boxes[:, :2] -= boxes[:, 2:] / 2
    max_scores, labels = scores.max(1), scores.argmax(1)
    keep = cv2.dnn.NMSBoxesBatched(
        boxes, max_scores, labels, _SCORE_THRESHOLD, 0.45 if name == YOLOX else 0.7
    )
    boxes[:, 2:] += boxes[:, :2]
    detections: Array = np.c_[boxes, max_scores, labels][list(keep)[:300]]
    return detections
