"""The AP of YOLO models in Detector and in their reference pipelines, and the box differences.

`NOPAD_DATA` must name a directory with `coco/`, `pennfudan/` and `models/`.
"""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import batched_nms, box_convert, box_iou

import nopad
from harness import (
    make_parser,
    print_header,
    print_row,
    set_up_benchmark,
)

Array = NDArray[Any]
Detections = dict[str, Tensor]
Pipeline = Callable[[Path], Detections]

SCORE_THRESHOLD, PAD_VALUE = 0.001, 114
INPUT_SIZES = {"yolov5n": 640, "yolox_nano": 416}


def letterbox_to_square(
    input_size: int, is_yolox: bool, bgr: Array
) -> tuple[Array, float, tuple[int, int]]:
    """Return the input of a YOLOv5 or YOLOX export, and the image's scale and offset in it."""
    scale = input_size / max(bgr.shape[:2])
    round_size = int if is_yolox else round
    height, width = (round_size(length * scale) for length in bgr.shape[:2])
    top, left = (0, 0) if is_yolox else ((input_size - height) // 2, (input_size - width) // 2)
    square = np.full((input_size, input_size, 3), PAD_VALUE, np.float32)
    square[top : top + height, left : left + width] = cv2.resize(bgr, (width, height))
    pixels = (square if is_yolox else square[..., ::-1] / 255).transpose(2, 0, 1)[None]
    return pixels, scale, (left, top)


def detect_with_square_padding(
    run: Callable[[Array], Array], input_size: int, is_yolox: bool, image_path: Path
) -> Detections:
    """Run a YOLOv5 or YOLOX export with its usual preprocessing, decoding and NMS."""
    bgr = cv2.imread(str(image_path))
    pixels, scale, offset = letterbox_to_square(input_size, is_yolox, bgr)
    rows = torch.tensor(run(pixels)[0])
    if is_yolox:
        grid = torch.tensor(
            [
                (x, y, stride)
                for stride in (8, 16, 32)
                for y, x in np.ndindex(input_size // stride, input_size // stride)
            ]
        )
        rows[:, :4] = torch.cat([rows[:, :2] + grid[:, :2], rows[:, 2:4].exp()], 1) * grid[:, 2:]
    scores, labels = (rows[:, 4:5] * rows[:, 5:]).max(1)
    rows, scores, labels = (tensor[scores > SCORE_THRESHOLD] for tensor in (rows, scores, labels))
    boxes = (box_convert(rows[:, :4], "cxcywh", "xyxy") - torch.tensor(offset * 2)) / scale
    keep = batched_nms(boxes, scores, labels, 0.45)
    if not is_yolox:
        boxes = boxes.clamp(torch.zeros(4), torch.tensor(bgr.shape[1::-1] * 2))
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def compute_first_output(session: onnxruntime.InferenceSession, pixels: Array) -> Array:
    return np.asarray(session.run(None, {"images": pixels})[0])


def train_yolo11(data: Path, directory: Path, epochs: int) -> tuple[Path, Pipeline]:
    """Train from random weights. Return the ONNX export and Ultralytics' `predict` pipeline."""
    os.environ |= {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(directory),
        "YOLO_VERBOSE": "false",
    }
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    labels = COCO(data / "train.json")
    for image in labels.imgs.values():
        image_path = directory / Path(image["file_name"]).name
        image_path.symlink_to((data / "images" / image["file_name"]).resolve())
        boxes = torch.tensor([annotation["bbox"] for annotation in labels.imgToAnns[image["id"]]])
        boxes = box_convert(boxes, "xywh", "cxcywh") / torch.tensor(
            [image["width"], image["height"]] * 2
        )
        np.savetxt(image_path.with_suffix(".txt"), np.c_[np.zeros(len(boxes)), boxes], "%g")
    (directory / "data.yaml").write_text(
        json.dumps({"train": str(directory), "val": str(directory), "names": ["person"]})
    )
    hyperparameters = {
        "epochs": epochs,
        "imgsz": 192,
        "batch": 8,
        "nbs": 8,
        "mosaic": 0,
        "cache": True,
    }
    YOLO("yolo11n.yaml").train(
        data=directory / "data.yaml",
        project=directory,
        name="run",
        val=False,
        plots=False,
        amp=False,
        **hyperparameters,
    )
    model = YOLO(directory / "run/weights/last.pt")

    def predict(image_path: Path) -> Detections:
        boxes = model.predict(image_path, conf=SCORE_THRESHOLD)[0].boxes
        return {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls.long()}

    return Path(model.export(format="onnx")), predict


def compute_average_precision(
    labels: COCO, results: list[Detections], category_ids: Sequence[int] = ()
) -> float:
    """Return COCO's box AP. `category_ids` maps labels to IDs, by default in ascending order."""
    category_ids = category_ids or sorted(labels.cats)
    rows = [
        {"image_id": image, "category_id": category_ids[label], "score": score, "bbox": box}
        for image, result in zip(labels.imgs, results, strict=True)
        for label, score, box in zip(
            result["labels"].tolist(),
            result["scores"].tolist(),
            box_convert(result["boxes"], "xyxy", "xywh").tolist(),
            strict=True,
        )
    ]
    evaluator = COCOeval(labels, labels.loadRes(rows), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return float(evaluator.stats[0])


def format_box_shifts(actual: list[Detections], expected: list[Detections]) -> list[str]:
    """Format the count of boxes with scores over 0.5, and quantiles of their largest edge shift."""
    shifts = []
    for result, reference in zip(actual, expected, strict=True):
        is_confident = result["scores"] > 0.5
        iou = box_iou(result["boxes"][is_confident], reference["boxes"]) * (
            result["labels"][is_confident, None] == reference["labels"]
        )
        shifts.append(
            (result["boxes"][is_confident] - reference["boxes"][iou.argmax(1)]).abs().amax(1)
        )
    quantiles = torch.cat(shifts).quantile(torch.tensor([0.5, 0.9, 1]))
    return [str(sum(map(len, shifts))), *(f"{value:.2f}" for value in quantiles)]


def report_model(
    name: str, onnx_path: Path, reference_pipeline: Pipeline, annotations: Path
) -> None:
    exact, fast = (
        nopad.Detector(onnx_path, score_threshold=SCORE_THRESHOLD, precision=precision)
        for precision in ("exact", "fast")
    )
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(annotations)
        image_paths = [
            annotations.parent / "images" / entry["file_name"] for entry in labels.imgs.values()
        ]
        actual, expected = exact(image_paths), list(map(reference_pipeline, image_paths))
        scores = [
            compute_average_precision(labels, results)
            for results in (actual, fast(image_paths), expected)
        ]
    print_row(name, *(f"{ap:.4f}" for ap in scores), *format_box_shifts(actual, expected))


def main() -> None:
    parser = make_parser(__doc__, repeat_count=1)
    parser.add_argument("--epochs", type=int, default=30, help="for YOLO11n; 0 skips it")
    args = set_up_benchmark(parser.parse_args())
    data = Path(os.environ["NOPAD_DATA"])
    print_header(
        "Model", "AP", "Fast", "Reference AP", "Boxes over 0.5", "Median shift", "90%", "Max"
    )
    for name, input_size in INPUT_SIZES.items():
        onnx_path = data / f"models/{name}.onnx"
        run = partial(compute_first_output, onnxruntime.InferenceSession(onnx_path))
        reference_pipeline = partial(
            detect_with_square_padding, run, input_size, name == "yolox_nano"
        )
        report_model(name, onnx_path, reference_pipeline, data / "coco/instances_val.json")
    if args.epochs == 0:
        return
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.redirect_stdout(io.StringIO()):
            trained = train_yolo11(data / "pennfudan", Path(directory), args.epochs)
        report_model("yolo11n", *trained, data / "pennfudan/val.json")


if __name__ == "__main__":
    main()
