"""Faster R-CNN and RetinaNet at 800/1333 in float32, compared with torchvision and ONNX Runtime.

If NOPAD_DATA names a directory with coco_sizes.csv, a second batch is sampled from those sizes.
"""

import argparse
import csv
import os
import random
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness import (
    Timing,
    Worker,
    benchmark_interleaved,
    make_parser,
    matches_any,
    print_header,
    print_row,
    set_up_benchmark,
)
from implementations import BenchmarkCase, Detections, Implementation, make_run
from workload import MOBILENET, REFERENCE_BATCH, RETINANET, Sizes, write_onnx, write_weights

NOPAD = Implementation("nopad")
TORCHVISION = [
    Implementation("torchvision", batching, is_tuned)
    for batching in ("loop", "grouped", "padded")
    for is_tuned in (True, False)
]
INFERENCE_BASELINES = [
    Implementation("ONNX Runtime"),
    Implementation("torchvision", "loop", is_tuned=True, is_compiled=True),
    *TORCHVISION,
]


class Measurement(NamedTuple):
    timing: Timing
    peak_gigabytes: float
    agreement: str  # the loss, or the fraction of detections that match the first case's


def compute_match_rate(actual: Sequence[Detections], expected: Sequence[Detections]) -> float:
    """Return the fraction of `actual` that is in `expected`, within 0.05 px and 1e-3 of score."""
    is_matched = []
    for a, b in zip(actual, expected, strict=True):
        matches = (
            ((a["boxes"][:, None] - b["boxes"]).abs().amax(2) <= 0.05)
            & ((a["scores"][:, None] - b["scores"]).abs() <= 1e-3)
            & (a["labels"][:, None] == b["labels"])
        )
        is_matched += matches.any(1).tolist()
    return float(sum(is_matched) / len(is_matched))


def measure_cases(
    cases: Mapping[str, BenchmarkCase], directory: Path, repeat_count: int, *, compare_outputs: bool
) -> dict[str, Measurement]:
    """Time each case in its own process. Outputs are compared with those of the first case."""
    workers = {
        name: Worker(make_run, case, directory, use_huge_pages=case.implementation.is_tuned)
        for name, case in cases.items()
    }
    reference, agreements = next(iter(workers.values())), dict.fromkeys(cases, "")

    def check_outputs() -> None:
        if not compare_outputs:
            return
        for name, case in cases.items():
            result = workers[name].result
            if case.is_training:
                # The tolerance is loose, since anchors and proposals are sampled at random.
                agrees, agreements[name] = abs(result / reference.result - 1) < 0.1, f"{result:.2f}"
            else:
                match_rate = compute_match_rate(result, reference.result)
                # Padding changes torchvision's results.
                agrees = match_rate >= 0.95 or case.implementation.batching in ("grouped", "padded")
                agreements[name] = f"{match_rate:.1%}"
            if not agrees:
                raise SystemExit(f"{name} disagrees with nopad: {agreements[name]}")

    timings = benchmark_interleaved(workers, repeat_count, check_outputs)
    return {
        name: Measurement(timings[name], workers[name].stop(), agreements[name]) for name in cases
    }


def report_baselines(
    title: str,
    sizes: Sizes,
    baselines: list[Implementation],
    args: argparse.Namespace,
    directory: Path,
) -> None:
    is_training = title.startswith("Training")
    selected = [baseline for baseline in baselines if matches_any(baseline, args.baselines)]
    cases = {
        str(implementation): BenchmarkCase(implementation, sizes, is_training, args.threads)
        for implementation in (NOPAD, *selected)
    }
    measurements = measure_cases(cases, directory, args.rounds, compare_outputs=True)
    print_header(
        title, "seconds", "nopad's speedup", "peak GB", "loss" if is_training else "matches"
    )
    for name, (timing, peak_gigabytes, agreement) in measurements.items():
        speedup = timing.format_ratio(measurements["nopad"].timing)
        print_row(name, timing.format(1), speedup, f"{peak_gigabytes:.2f}", agreement)


def report_variants(
    title: str,
    pairs: Mapping[str, tuple[BenchmarkCase, BenchmarkCase]],
    repeat_count: int,
    directory: Path,
) -> None:
    print_header("", "seconds", title, "ratio", "peak GB")
    for name, (base_case, variant_case) in pairs.items():
        cases = {"base": base_case, "variant": variant_case}
        base, variant = measure_cases(
            cases, directory, repeat_count, compare_outputs=False
        ).values()
        times = (base.timing.format(1), variant.timing.format(1))
        memory = f"{base.peak_gigabytes:.2f} and {variant.peak_gigabytes:.2f}"
        print_row(name, *times, variant.timing.format_ratio(base.timing), memory)


def report_scaling(args: argparse.Namespace, directory: Path) -> None:
    cases = {
        "Detector, 1 image": BenchmarkCase(NOPAD, REFERENCE_BATCH[:1], False, args.threads),
        "Detector, 4 images": BenchmarkCase(NOPAD, REFERENCE_BATCH, False, args.threads),
        "Training step, 1 image": BenchmarkCase(NOPAD, REFERENCE_BATCH[:1], True, args.threads),
    }
    if "threads" in args.tables:
        pairs = {name: (case, replace(case, thread_count=1)) for name, case in cases.items()}
        report_variants("on one thread", pairs, 3 * args.rounds, directory)  # short runs are noisy
    if "growth" in args.tables:
        pairs = {
            name: (case, replace(case, sizes=[*case.sizes] * 10)) for name, case in cases.items()
        }
        del pairs["Detector, 1 image"]
        report_variants("ten times the batch", pairs, args.rounds, directory)


def sample_coco_sizes() -> Sizes:
    with (Path(os.environ["NOPAD_DATA"]) / "coco_sizes.csv").open() as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), 4)
    return [(int(row["height"]), int(row["width"])) for row in rows]


def main() -> None:
    parser = make_parser(__doc__, repeat_count=3, filters=["--baselines"])
    tables = ["inference", "training", "coco", "threads", "growth", "retinanet", "mobilenet"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    args = set_up_benchmark(parser.parse_args())
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        write_weights(directory)
        if {"inference", "coco"} & set(args.tables):
            with warnings.catch_warnings(action="ignore"):
                write_onnx(directory)
        if "inference" in args.tables:
            report_baselines("Inference", REFERENCE_BATCH, INFERENCE_BASELINES, args, directory)
        if "training" in args.tables:
            report_baselines("Training step", REFERENCE_BATCH, TORCHVISION, args, directory)
        if "coco" in args.tables and "NOPAD_DATA" in os.environ:
            sizes = sample_coco_sizes()
            title = "Inference on " + ", ".join(f"{height}x{width}" for height, width in sizes)
            report_baselines(title, sizes, INFERENCE_BASELINES, args, directory)
        report_scaling(args, directory)
        if "retinanet" in args.tables:
            write_weights(directory, RETINANET)
            report_baselines(
                "RetinaNet, inference", REFERENCE_BATCH, TORCHVISION[:2], args, directory
            )
        if "mobilenet" in args.tables:
            write_weights(directory, MOBILENET)
            report_baselines(
                "Training step, MobileNetV3", REFERENCE_BATCH, TORCHVISION[:2], args, directory
            )


if __name__ == "__main__":
    main()
