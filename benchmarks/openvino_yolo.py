"""Runs an Ultralytics model with OpenVINO and OpenCV, as a class and as a command.

This is the baseline of interfaces.py. It does not import torch, so that the command starts quickly.
The model is static, and has the input that `add_openvino_preprocessing` gives it.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # disables telemetry
import openvino  # noqa: E402

Array = NDArray[Any]
Result = dict[str, Array]
Task = Literal["detect", "segment", "obb"]

SCORE_THRESHOLD = 0.25
_IOU_THRESHOLD, _MAX_DETECTIONS, _CLASS_COUNT, _PAD_COLOR = 0.7, 300, 80, (114,) * 3


class OpenVinoYolo:
    def __init__(
        self,
        model: Path | openvino.Model,
        task: Task,
        core: openvino.Core,
        thread_count: int,
        stream_count: int = 1,
    ) -> None:
        config = {
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": thread_count,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        if isinstance(model, Path):  # Later loads read the compiled model from this cache.
            config["CACHE_DIR"] = str(model.with_suffix(".cache"))
        compiled = core.compile_model(model, "CPU", config)
        self.task, self.requests = (
            task,
            [compiled.create_infer_request() for _ in range(stream_count)],
        )
        _, self.height, self.width, _ = compiled.input().shape

    def __call__(self, image: Array, is_bgr: bool = False, stream: int = 0) -> Result:
        """Return the detections in `image` [H, W, 3], under the keys that nopad uses."""
        scale = max(self.height, self.width) / max(image.shape[:2])
        height, width = (round(length * scale) for length in image.shape[:2])
        pad_y, pad_x = self.height - height, self.width - width
        top, left = pad_y // 2, pad_x // 2
        padded = image if scale == 1 else cv2.resize(image, (width, height))
        if is_bgr:
            padded = cv2.cvtColor(padded, cv2.COLOR_BGR2RGB)
        if pad_y or pad_x:
            padded = cv2.copyMakeBorder(
                padded, top, pad_y - top, left, pad_x - left, cv2.BORDER_CONSTANT, value=_PAD_COLOR
            )
        outputs = self.requests[stream].infer(padded[None], share_inputs=True, share_outputs=True)
        predictions, class_end = outputs[0][0], 4 + _CLASS_COUNT
        rows = predictions[:, predictions[4:class_end].max(0) > SCORE_THRESHOLD].T
        scores, labels = rows[:, 4:class_end].max(1), rows[:, 4:class_end].argmax(1)
        keep = self._apply_nms(rows, scores, labels)[:_MAX_DETECTIONS]
        rows, result = rows[keep], {"scores": scores[keep], "labels": labels[keep]}
        centers, sizes = (rows[:, :2] - (left, top)) / scale, rows[:, 2:4] / scale
        if self.task == "obb":
            return result | {"rotated_boxes": np.c_[centers, sizes, rows[:, -1]]}
        result["boxes"] = np.c_[centers - sizes / 2, centers + sizes / 2]
        if self.task == "segment":
            assert padded is image, "_assemble_masks supports only images of the input size"
            result["masks"] = _assemble_masks(outputs[1][0], rows[:, class_end:], result["boxes"])
        return result

    def detect_files(self, paths: Sequence[Path], is_reduced: bool = False) -> list[Result]:
        """Each stream decodes and runs a share of `paths`. `is_reduced` decodes at 1/4 size."""
        flags = cv2.IMREAD_REDUCED_COLOR_4 if is_reduced else cv2.IMREAD_COLOR
        stream_count = len(self.requests)

        def run_stream(stream: int) -> list[Result]:
            begin, end = (len(paths) * index // stream_count for index in (stream, stream + 1))
            images = (np.asarray(cv2.imread(str(path), flags)) for path in paths[begin:end])
            return [self(image, is_bgr=True, stream=stream) for image in images]

        with ThreadPoolExecutor(stream_count) as pool:
            return list(chain(*pool.map(run_stream, range(stream_count))))

    def _apply_nms(self, rows: Array, scores: Array, labels: Array) -> list[int]:
        thresholds = (SCORE_THRESHOLD, _IOU_THRESHOLD)
        if self.task != "obb":
            boxes = np.c_[rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]
            return list(cv2.dnn.NMSBoxesBatched(boxes, scores, labels, *thresholds))
        # Boxes of different classes are moved apart, so that they do not suppress each other.
        offsets = labels[:, None] * 4 * max(self.height, self.width)
        columns = (rows[:, :2] + offsets, rows[:, 2:4], np.degrees(rows[:, -1]))
        rectangles = list(zip(*(column.tolist() for column in columns), strict=True))
        return list(cv2.dnn.NMSBoxesRotated(rectangles, scores, *thresholds))


def _assemble_masks(prototypes: Array, coefficients: Array, boxes: Array) -> Array:
    """Return binary masks [D, H, W]. Logits are computed and upsampled only around each box."""
    stride, (_, height, width) = 4, prototypes.shape
    masks = np.zeros((len(boxes), stride * height, stride * width), np.uint8)
    pixel_boxes = np.ceil(boxes).clip(0, masks.shape[:0:-1] * 2).astype(int).tolist()
    for mask, weights, (x1, y1, x2, y2) in zip(masks, coefficients, pixel_boxes, strict=True):
        top, left = max(y1 // stride - 1, 0), max(x1 // stride - 1, 0)
        cells = prototypes[:, top : y2 // stride + 2, left : x2 // stride + 2]
        logits = cv2.resize(np.einsum("c,chw->hw", weights, cells), None, fx=stride, fy=stride)
        crop = logits[
            y1 - stride * top : y2 - stride * top, x1 - stride * left : x2 - stride * left
        ]
        mask[y1:y2, x1:x2] = crop > 0
    return masks


def _to_json(result: Result) -> dict[str, object]:
    entry: dict[str, object] = {key: x.tolist() for key, x in result.items() if key != "masks"}
    if "masks" in result:
        from pycocotools.mask import encode

        encodings = (encode(np.asfortranarray(mask)) for mask in result["masks"])
        entry["masks"] = [os.fsdecode(encoding["counts"]) for encoding in encodings]
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--task", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--reduced", action="store_true", help="decode JPEGs at 1/4 size")
    args = parser.parse_args()
    cv2.setNumThreads(args.threads)
    paths = sorted(args.directory.iterdir())
    stream_count = min(len(paths), args.threads)
    model = OpenVinoYolo(args.model, args.task, openvino.Core(), args.threads, stream_count)
    results = model.detect_files(paths, args.reduced)
    args.json.write_text(json.dumps(list(map(_to_json, results))))


if __name__ == "__main__":
    main()
