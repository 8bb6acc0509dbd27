"""Small models from uint8 pixels to boxes, compared with OpenVINO, ONNX Runtime and ncnn.

A baseline gets a static model for each image's shape or, as is common, for a padded square.
YOLOX-Nano needs `NOPAD_DATA`. `NOPAD_BENCH_CACHE` names a directory that caches the exports.
"""

import argparse
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import torch

import nopad
from chart import draw_speed_chart
from harness import (
    Run,
    Size,
    benchmark_interleaved,
    make_parser,
    matches_any,
    open_cache_directory,
    print_header,
    print_row,
    set_up_benchmark,
)
from small_baselines import (
    CORE,
    Array,
    Runner,
    compute_padded_size,
    detect_objects,
    make_ncnn_runner,
    make_onnx_runtime_runner,
    make_openvino_runners,
)
from small_exports import (
    TEXT_DETECTOR,
    YOLOX,
    get_onnx_path,
    list_detector_names,
    load_sample_images,
)

Precision = Literal["exact", "fast", "int8"]

# Each workload has image sizes for the object detectors, and page sizes for the text detector.
WORKLOADS = {
    "One 480x640 image": ([(480, 640)], [(736, 544)]),
    "One 720x1280 frame": ([(720, 1280)], []),
    "Four mixed shapes": (
        [(480, 640), (640, 427), (427, 640), (375, 500)],
        [(736, 544), (544, 736), (320, 960), (608, 512)],
    ),
}
BASELINES = (
    "OpenVINO, float32",
    "OpenVINO, default",
    "OpenVINO, square",
    "ONNX Runtime",
    "ONNX Runtime, square",
    "ncnn",
)
# Calls per timed sample, so that caches are warm and other implementations' threads are idle.
CALL_COUNT = 4


def make_nopad_run(name: str, path: Path, images: list[Array], precision: Precision) -> Run:
    """Return a function that computes each image's scores, or the text detector's map."""
    if name == TEXT_DETECTOR:
        network = nopad.Network(path, precision=precision)
        pages = list(map(torch.from_numpy, images))
        return lambda: [outputs[0].numpy() for outputs in network(pages)]
    detector = nopad.Detector(path, precision=precision)
    return lambda: [result["scores"].numpy() for result in detector(images)]


def make_baseline_run(
    name: str, images: list[Array], is_square: bool, make_runners: Callable[[Size], list[Runner]]
) -> Run:
    """Return the baseline's equivalent of `make_nopad_run`. The streams split the images."""
    if name == YOLOX:
        images = [np.ascontiguousarray(image[..., ::-1]) for image in images]
    sizes = [compute_padded_size(name, image, is_square) for image in images]
    runners = {size: make_runners(size) for size in set(sizes)}
    stream_count = len(runners[sizes[0]])

    def run_stream(stream: int) -> list[Array]:
        outputs = [
            detect_objects(name, runners[sizes[i]][stream], images[i], sizes[i])
            for i in range(stream, len(images), stream_count)
        ]
        return outputs if name == TEXT_DETECTOR else [rows[:, 4] for rows in outputs]

    if stream_count == 1:
        return partial(run_stream, 0)
    pool = ThreadPoolExecutor(stream_count)
    return lambda: list(chain(*pool.map(run_stream, range(stream_count))))


def make_baseline_variants(
    baseline: str, name: str, path: Path, images: list[Array], thread_count: int
) -> list[Run]:
    """Return a run for each configuration of `baseline` that may be its fastest."""
    make_run = partial(make_baseline_run, name, images, baseline.endswith("square"))
    if not baseline.startswith("OpenVINO"):
        make_runner = make_ncnn_runner if baseline == "ncnn" else make_onnx_runtime_runner
        return [make_run(lambda size: [make_runner(name, path, size, thread_count)])]
    variants = []
    for stream_count in {1, min(len(images), thread_count)}:
        config: dict[str, object] = {
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": thread_count,
        }
        if baseline.endswith("float32"):
            config["INFERENCE_PRECISION_HINT"] = "f32"
        variants.append(make_run(partial(make_openvino_runners, name, path, config=config)))
    return variants


def call_repeatedly(run: Run) -> None:
    for _ in range(CALL_COUNT):
        run()


def report_model(
    name: str, path: Path, sizes: list[Size], args: argparse.Namespace
) -> dict[str, float]:
    """Print a table row, and return each implementation's milliseconds."""
    if name == TEXT_DETECTOR:
        images = [(image / 127.5 - 1).contiguous().numpy() for image in load_sample_images(sizes)]
    else:
        images = [
            image.permute(1, 2, 0).contiguous().numpy() for image in load_sample_images(sizes)
        ]
    variants = {
        "exact": [make_nopad_run(name, path, images, "exact")],
        "fast": [make_nopad_run(name, path, images, "fast")],
    }
    for baseline in args.baselines:
        with contextlib.suppress(NotImplementedError):
            variants[baseline] = make_baseline_variants(baseline, name, path, images, args.threads)
    # OpenCV rounds resized pixels to uint8, which changes the scores slightly.
    for baseline in variants.keys() & {"OpenVINO, float32", "ONNX Runtime", "ncnn"}:
        actual, reference = (variants[key][0]()[0] for key in ("exact", baseline))
        if (
            abs(actual.max() - reference.max()) > 0.05
            or abs(actual.size - reference.size) > 2 + actual.size / 5
        ):
            raise SystemExit(f"{baseline} disagrees with nopad on {name}")
    runs = {
        f"{key}/{index}": partial(call_repeatedly, run)
        for key in variants
        for index, run in enumerate(variants[key])
    }
    timings = benchmark_interleaved(runs, args.rounds)
    fastest = {
        key: min(
            (timings[f"{key}/{index}"] for index in range(len(variants[key]))),
            key=lambda timing: timing.median,
        )
        for key in variants
    }
    cells = [fastest[key].format(CALL_COUNT * 1e-3) for key in ("exact", "fast")]
    for baseline in args.baselines:
        if baseline in fastest:
            speedups = (fastest[baseline].format_ratio(fastest[key]) for key in ("exact", "fast"))
            cells.append(", ".join(speedups))
        else:
            cells.append("Does not load")
    print_row(name, *cells)
    return {key: timing.median / CALL_COUNT * 1e3 for key, timing in fastest.items()}


def main() -> None:
    parser = make_parser(__doc__, repeat_count=9, filters=["--models", "--workloads"])
    parser.add_argument(
        "--baselines",
        nargs="*",
        choices=BASELINES[1:],
        default=BASELINES[1:],
        help=f"besides {BASELINES[0]}",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file for the first workload")
    args = set_up_benchmark(parser.parse_args())
    args.baselines = [BASELINES[0], *args.baselines]
    default_precision = CORE.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    print(f"OpenVINO's default precision is {default_precision}.")
    print("Each baseline's column has the speedups of exact and of fast precision over it.")
    with open_cache_directory() as directory:
        for title, (image_sizes, page_sizes) in WORKLOADS.items():
            if not matches_any(title, args.workloads):
                continue
            print_header(title, "Exact, ms", "Fast, ms", *args.baselines)
            milliseconds = {}
            for name in (*list_detector_names(), TEXT_DETECTOR):
                sizes = page_sizes if name == TEXT_DETECTOR else image_sizes
                if sizes and matches_any(name, args.models):
                    milliseconds[name] = report_model(
                        name, get_onnx_path(name, directory), sizes, args
                    )
            if args.chart:
                draw_speed_chart(milliseconds, args.chart)
                args.chart = None


if __name__ == "__main__":
    main()
