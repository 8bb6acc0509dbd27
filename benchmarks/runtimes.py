"""Detector compared with OpenVINO's fastest configuration, in each of their precisions.

OpenVINO is tried with static and dynamic shapes, and with one and two streams. Its images are
resized beforehand, which is not timed. On a CPU with AMX, fast precision also runs without it.
"""

import argparse
import os
import sys
import tempfile
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

import nopad
from harness import (
    Run,
    benchmark_interleaved,
    make_parser,
    matches_any,
    print_header,
    print_row,
    set_up_benchmark,
)
from large_exports import EXPORTERS, Export, export_model

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # disables telemetry
import openvino  # noqa: E402

CORE = openvino.Core()


def compile_openvino_run(
    model: Any, images: list[Any], config: dict[str, Any], is_static: bool
) -> Run:
    def compile_for_shape(shape: tuple[int, ...] | None) -> Any:
        clone = model.clone()
        if shape:
            clone.reshape(list(shape))
        return CORE.compile_model(clone, "CPU", config)

    shapes = [image.shape if is_static else None for image in images]
    compiled = {shape: compile_for_shape(shape) for shape in set(shapes)}
    # A request for each image would spread the activations over more memory.
    stream_count = config["NUM_STREAMS"]
    requests = [
        {shape: compiled[shape].create_infer_request() for shape in compiled}
        for _ in range(stream_count)
    ]
    pool = ThreadPoolExecutor(stream_count)
    # Assigning the images in order of size balances the streams.
    order = sorted(range(len(images)), key=lambda index: images[index].size)

    def run_stream(stream: int) -> dict[int, Any]:
        return {
            index: requests[stream][shapes[index]]
            .infer(images[index], share_inputs=True)
            .to_tuple()
            for index in order[stream::stream_count]
        }

    def run_all_streams() -> list[Any]:
        outputs = ChainMap(*pool.map(run_stream, range(stream_count)))
        return [outputs[index] for index in range(len(images))]

    return run_all_streams


def select_fastest_openvino_runner(
    model: Any, images: list[Any], hint: str | None, thread_count: int
) -> tuple[str, Run]:
    runners = {}
    shape_modes = (True, False) if model.is_dynamic() else (True,)
    for is_static in shape_modes:
        for stream_count in (1, 2):
            config: dict[str, object] = {
                "NUM_STREAMS": stream_count,
                "INFERENCE_NUM_THREADS": thread_count,
                # Models of two sizes would be pinned to the same core.
                "ENABLE_CPU_PINNING": False,
            }
            if hint:
                config["INFERENCE_PRECISION_HINT"] = hint
            name = f"{'static' if is_static else 'dynamic'}, streams={stream_count}"
            runners[name] = compile_openvino_run(model, images, config, is_static)
    timings = benchmark_interleaved(runners, repeat_count=2)
    fastest = min(timings, key=lambda name: min(timings[name].seconds))
    return fastest, runners[fastest]


def compute_score_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the maximum difference between the top ten scores of any image."""
    return max(
        float((a.topk(10).values - b.topk(10).values).abs().max())
        for a, b in zip(actual, expected, strict=True)
    )


def report_model(name: str, exported: Export, directory: Path, args: argparse.Namespace) -> None:
    def make_nopad_run(precision: Any) -> Run:
        detector = nopad.Detector(directory / "model.safetensors", precision=precision)
        return partial(detector, exported.images)

    nopad_runs = {
        f"nopad, {precision}": make_nopad_run(precision) for precision in ("exact", "fast")
    }
    if "amx_bf16" in Path("/proc/cpuinfo").read_text():
        with mock.patch.dict(os.environ, NOPAD_CPU_WITHOUT="amx"):
            nopad_runs["nopad, fast without AMX"] = make_nopad_run("fast")
    model = CORE.read_model(directory / "model.onnx")
    default = CORE.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    variants: dict[str, tuple[Any, str | None]] = {"f32": (model, "f32")}
    if default != "f32":
        variants[f"default ({default})"] = (model, None)
    baseline_runs = {}
    for precision, (variant, hint) in variants.items():
        config_name, run = select_fastest_openvino_runner(
            variant, exported.onnx_inputs, hint, args.threads
        )
        baseline_runs[f"OpenVINO, {precision}: {config_name}"] = run

    scores = {key: [result["scores"] for result in run()] for key, run in nopad_runs.items()}
    scores |= {
        key: [exported.get_scores(outputs) for outputs in run()]
        for key, run in baseline_runs.items()
    }
    score_errors = {
        key: compute_score_error(actual, scores["nopad, exact"]) for key, actual in scores.items()
    }
    if score_errors[next(iter(baseline_runs))] > 1e-3:
        raise SystemExit(f"OpenVINO in float32 disagrees with nopad on {name}")
    timings = benchmark_interleaved(nopad_runs | baseline_runs, args.rounds)
    print_header(name, "ms", *(f"ratio to {key}" for key in nopad_runs), "score error")
    for key, timing in timings.items():
        speedups = [timing.format_ratio(timings[nopad_key]) for nopad_key in nopad_runs]
        print_row(key, timing.format(), *speedups, f"{score_errors[key]:.0e}")


def main() -> None:
    parser = make_parser(__doc__, repeat_count=7, filters=["--models"])
    args = set_up_benchmark(parser.parse_args())
    print(f"OpenVINO {openvino.get_version()}")
    for name in EXPORTERS:
        if matches_any(name, args.models):
            with tempfile.TemporaryDirectory() as directory:
                report_model(name, export_model(name, Path(directory)), Path(directory), args)


if __name__ == "__main__":
    main()
