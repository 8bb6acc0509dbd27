"""Exports or locates the small models' ONNX files."""

import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import onnx
import skimage
import torch
import torch.nn.functional as F
from torch import Tensor

import nopad

ULTRALYTICS_MODELS = {
    "YOLOv8n": "yolov8n",
    "YOLO11n": "yolo11n",
    "YOLO26n": "yolo26n",
    "YOLO26s": "yolo26s",
}
YOLOX, TEXT_DETECTOR = "YOLOX-Nano", "PP-OCRv6"
SEGMENTATION_MODEL, ORIENTED_BOX_MODEL = "YOLO11n-seg", "YOLO11n-obb"

_CONFIG_NAMES = ULTRALYTICS_MODELS | {
    SEGMENTATION_MODEL: "yolo11n-seg",
    ORIENTED_BOX_MODEL: "yolo11n-obb",
}
_EXPORTER = Path(__file__).parents[1] / "tests/support/ultralytics_reference.py"
_SAMPLE_NAMES = ("coffee.png", "astronaut.png", "chelsea.png", "rocket.jpg")


def load_sample_images(sizes: list[tuple[int, int]]) -> list[Tensor]:
    images = (nopad.read_image(Path(skimage.data_dir, name))[None] for name in _SAMPLE_NAMES)
    return [
        F.interpolate(image, size, mode="bilinear")[0]
        for image, size in zip(images, sizes, strict=False)
    ]


def list_detector_names() -> list[str]:
    if "NOPAD_DATA" in os.environ:
        return [*ULTRALYTICS_MODELS, YOLOX]
    return list(ULTRALYTICS_MODELS)


def get_onnx_path(name: str, directory: Path) -> Path:
    """Return the model's ONNX file. Ultralytics' models get 80 classes and seeded weights."""
    if name == YOLOX:
        return Path(os.environ["NOPAD_DATA"], "models/yolox_nano.onnx")
    if name == TEXT_DETECTOR:
        return Path(
            str(distribution("rapidocr").locate_file("rapidocr/models/PP-OCRv6_det_small.onnx"))
        )
    path = directory / name / "0.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(load_sample_images([(480, 640), (640, 480)]), path.with_name("images.pt"))
        options = {"dynamic": True, "nms": False} if "26" in name else {"dynamic": True}
        case = json.dumps([_CONFIG_NAMES[name], options, 80])
        subprocess.run(
            [sys.executable, _EXPORTER, path.parent, case], check=True, capture_output=True
        )
    return path


def make_static_model(path: Path, height: int, width: int) -> bytes:
    """Fix the input size, so that a runtime constant-folds the shape arithmetic."""
    model = onnx.load(path)
    for axis, length in zip(
        model.graph.input[0].type.tensor_type.shape.dim, (1, 3, height, width), strict=True
    ):
        axis.dim_value = length
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return bytes(model.SerializeToString())
