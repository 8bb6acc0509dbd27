"""int8 compared with OpenVINO's: the time from uint8 pixels to boxes, and the drop in AP.

`NOPAD_DATA` must name a directory with `coco/` and `models/`. `NOPAD_BENCH_CACHE` names a cache
for the exports and NNCF's models, which take minutes. To restrict both runtimes to AVX2, set
`ATEN_CPU_CAPABILITY=avx2 NOPAD_CPU_WITHOUT=vnni ONEDNN_MAX_CPU_ISA=AVX2`.
"""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from pycocotools.coco import COCO
from torchvision.ops import box_convert

import large_exports
import nopad
import small_exports
from harness import (
    Run,
    benchmark_interleaved,
    make_parser,
    matches_any,
    open_cache_directory,
    print_header,
    print_row,
    set_up_benchmark,
)
from nncf_quantization import quantize_model
from runtimes import select_fastest_openvino_runner
from small_baselines import CORE, Array, compile_openvino_runners, compute_padded_size
from small_models import Precision, call_repeatedly, make_baseline_run, make_nopad_run
from transformer_detectors import DETR, get_random_model_builders, load_detr
from yolo_accuracy import (
    INPUT_SIZES,
    SCORE_THRESHOLD,
    Detections,
    compute_average_precision,
    detect_with_square_padding,
    letterbox_to_square,
)

YOLOS = ("YOLOv8n", "YOLO11n", "YOLO26n", "YOLO26s", small_exports.YOLOX)
RT_DETR, DETR_NAME = "RT-DETRv2 ResNet-18", "DETR ResNet-50"
PRECISIONS: tuple[Precision, ...] = ("int8", "fast")
# OpenVINO runs unquantized layers in bfloat16 by default, even if it is restricted to AVX2.
OPENVINO_FLOAT_HINT = "f32" if "ONEDNN_MAX_CPU_ISA" in os.environ else None


def make_yolo_runs(name: str, directory: Path, thread_count: int) -> dict[str, Run]:
    """Return the runs on one 480x640 image. The baseline is a static model of that shape."""
    model_path = small_exports.get_onnx_path(name, directory)
    images = [
        small_exports.load_sample_images([(480, 640)])[0].permute(1, 2, 0).contiguous().numpy()
    ]
    size = compute_padded_size(name, images[0], False)
    static_path = directory / f"{name}.static.onnx"
    static_path.write_bytes(small_exports.make_static_model(model_path, *size))

    def preprocess(image_path: Path) -> Array:
        is_rgb = name != small_exports.YOLOX
        pixels = cv2.imread(str(image_path))
        scale = 1 / 255 if is_rgb else 1
        return np.asarray(cv2.dnn.blobFromImage(pixels, scale, size[::-1], swapRB=is_rgb))

    with contextlib.redirect_stdout(io.StringIO()):
        model = quantize_model(static_path, preprocess, directory / f"{name}.xml")
    hints = {"INFERENCE_PRECISION_HINT": OPENVINO_FLOAT_HINT} if OPENVINO_FLOAT_HINT else {}
    config: dict[str, object] = {"NUM_STREAMS": 1, "INFERENCE_NUM_THREADS": thread_count, **hints}
    runners = compile_openvino_runners(name, model, config)
    runs: dict[str, Run] = {
        precision: make_nopad_run(name, model_path, images, precision) for precision in PRECISIONS
    }
    runs["baseline"] = make_baseline_run(name, images, False, lambda _: runners)
    return {key: partial(call_repeatedly, run) for key, run in runs.items()}


@cache
def quantize_transformer(name: str, directory: Path) -> tuple[large_exports.Export, list[Any], Any]:
    """Return the export, its int8 models (NNCF's default and transformer modes), and preprocess."""
    model_directory = directory / name
    model_directory.mkdir(exist_ok=True)
    exported = large_exports.export_model(name, model_directory)
    processor = (load_detr if name == DETR_NAME else get_random_model_builders()[name])()[1]

    def preprocess(image_path: Path) -> Array:
        return np.asarray(processor([nopad.read_image(image_path)])["pixel_values"])

    with contextlib.redirect_stdout(io.StringIO()):
        models = [
            quantize_model(
                model_directory / "model.onnx",
                preprocess,
                model_directory / f"{mode}.xml",
                mode == "transformer",
            )
            for mode in ("default", "transformer")
        ]
    return exported, models, preprocess


def make_transformer_runs(name: str, directory: Path, thread_count: int) -> dict[str, Run]:
    """Return the runs on four images. The baseline's images are resized beforehand."""
    exported, models, _ = quantize_transformer(name, directory)
    model_path = directory / name / "model.safetensors"
    runs: dict[str, Run] = {
        precision: partial(nopad.Detector(model_path, precision=precision), exported.images)
        for precision in PRECISIONS
    }
    for index, model in enumerate(models):
        try:
            runs[f"baseline {index}"] = select_fastest_openvino_runner(
                model, exported.onnx_inputs, OPENVINO_FLOAT_HINT, thread_count
            )[1]
        except RuntimeError as error:
            print(f"OpenVINO fails on {name}: {error}", file=sys.stderr)
    return runs


def report_timings(directory: Path, args: argparse.Namespace) -> None:
    print_header(
        "ms for an image", "int8", "Fast", "OpenVINO, int8", "int8 speedup", "Fast speedup"
    )
    for name in (*YOLOS, RT_DETR, DETR_NAME):
        if matches_any(name, args.models):
            make_runs = make_yolo_runs if name in YOLOS else make_transformer_runs
            runs = make_runs(name, directory, args.threads)
            timings = benchmark_interleaved(runs, args.rounds * (5 if name in YOLOS else 1))
            nopad_timings = [timings.pop(precision) for precision in PRECISIONS]
            baseline = min(timings.values(), key=lambda timing: timing.median, default=None)
            unit = 4e-3  # each run processes four images
            baseline_cells = (
                [baseline.format(unit), *map(baseline.format_ratio, nopad_timings)]
                if baseline
                else ["Fails"]
            )
            print_row(name, *(timing.format(unit) for timing in nopad_timings), *baseline_cells)


def make_yolo_pipelines(name: str, directory: Path) -> Iterator[Callable[[Path], Detections]]:
    """Yield OpenVINO's float32 and int8 pipelines, on the exported square input."""
    model_path = Path(os.environ["NOPAD_DATA"], f"models/{name}.onnx")
    input_size, is_yolox = INPUT_SIZES[name], name == "yolox_nano"

    def preprocess(image_path: Path) -> Array:
        return letterbox_to_square(input_size, is_yolox, cv2.imread(str(image_path)))[0]

    def compute_first_output(compiled: Any, pixels: Array) -> Array:
        return np.asarray(compiled(pixels)[0])

    for compiled in (
        CORE.compile_model(model_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}),
        CORE.compile_model(
            quantize_model(model_path, preprocess, directory / f"{name}.xml"), "CPU"
        ),
    ):
        yield partial(
            detect_with_square_padding,
            partial(compute_first_output, compiled),
            input_size,
            is_yolox,
        )


def make_detr_pipelines(directory: Path) -> Iterator[Callable[[Path], Detections]]:
    _, models, preprocess = quantize_transformer(DETR_NAME, directory)

    def detect_objects(compiled: Any, image_path: Path) -> Detections:
        logits, boxes = (
            torch.tensor(output[0]) for output in compiled(preprocess(image_path)).to_tuple()
        )
        scores, labels = logits.softmax(1)[:, :-1].max(1)
        image_scale = torch.tensor(nopad.read_image(image_path).shape[:0:-1] * 2)
        boxes = box_convert(boxes, "cxcywh", "xyxy") * image_scale
        return {"boxes": boxes, "scores": scores, "labels": labels}

    for model in models:
        yield partial(detect_objects, CORE.compile_model(model, "CPU"))


def report_accuracy(directory: Path, names: list[str]) -> None:
    """Print the AP drops. DETR has the same float32 AP in any runtime, so it is measured once."""
    print_header("AP on COCO", "Exact", "int8", "nopad's drop", "NNCF's drop")
    data = Path(os.environ["NOPAD_DATA"])
    for name in names:
        with contextlib.redirect_stdout(io.StringIO()):
            labels = COCO(data / "coco/instances_val.json")
            image_paths = [
                data / "coco/images" / entry["file_name"] for entry in labels.imgs.values()
            ]
            evaluate = partial(
                compute_average_precision,
                labels,
                category_ids=() if name in INPUT_SIZES else range(91),
            )
            model = data / f"models/{name}.onnx" if name in INPUT_SIZES else DETR
            exact, int8 = (
                evaluate(
                    nopad.Detector(model, precision=precision, score_threshold=SCORE_THRESHOLD)(
                        image_paths
                    )
                )
                for precision in ("exact", "int8")
            )
            pipelines = (
                make_yolo_pipelines(name, directory)
                if name in INPUT_SIZES
                else make_detr_pipelines(directory)
            )
            baseline_aps = [evaluate(list(map(pipeline, image_paths))) for pipeline in pipelines]
        float_ap = baseline_aps.pop(0) if name in INPUT_SIZES else exact
        ap_drops = ", ".join(f"{float_ap - ap:.4f}" for ap in baseline_aps)
        print_row(name, *(f"{ap:.4f}" for ap in (exact, int8, exact - int8)), ap_drops)


def main() -> None:
    parser = make_parser(__doc__, repeat_count=5, filters=["--models"])
    evaluated_models = [*INPUT_SIZES, "detr"]
    parser.add_argument("--scores", nargs="*", choices=evaluated_models, default=evaluated_models)
    args = set_up_benchmark(parser.parse_args())
    with open_cache_directory() as directory:
        report_timings(directory, args)
        report_accuracy(directory, args.scores)


if __name__ == "__main__":
    main()
