"""Compares each model's time and peak memory with another build's, such as the last release.

`--other` is the Python of an environment with the other build. Each build converts each model
itself, and then runs it in a new process.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import nopad
from harness import (
    Run,
    Worker,
    benchmark_interleaved,
    make_parser,
    matches_any,
    print_header,
    print_row,
    set_up_benchmark,
)
from implementations import BenchmarkCase, Implementation, make_run
from transformer_detectors import get_random_model_builders, load_detr, make_training_step
from workload import (
    MOBILENET,
    REFERENCE_BATCH,
    RESNET,
    RETINANET,
    load_model,
    make_images,
    write_weights,
)

DETR, TRAINING_PREFIX = "DETR ResNet-50", "training "
TORCHVISION_MODELS = (RESNET, MOBILENET, RETINANET)
TRANSFORMER_BUILDERS = {DETR: load_detr, **get_random_model_builders()}


def make_conversion_run(name: str, model_path: Path) -> Run:
    torch.manual_seed(0)
    if name in TORCHVISION_MODELS:
        model = nopad.from_torchvision(load_model(model_path.parent))
    else:
        model = nopad.from_transformers(*TRANSFORMER_BUILDERS[name]())
    return partial(nopad.save, model, model_path)


def make_timed_run(name: str, model_path: Path, thread_count: int) -> Run:
    torch.set_num_threads(thread_count)
    images = make_images(REFERENCE_BATCH)
    if name == TRAINING_PREFIX + RESNET:
        case = BenchmarkCase(Implementation("nopad"), REFERENCE_BATCH, True, thread_count)
        return make_run(case, model_path.parent)
    if name == TRAINING_PREFIX + DETR:
        return make_training_step(*load_detr(), "nopad", images)
    detector = nopad.Detector(model_path)
    return lambda: len(detector(images))


def main() -> None:
    parser = make_parser(__doc__, repeat_count=3, filters=["--models"])
    parser.add_argument("--other", metavar="PYTHON", required=True)
    args = set_up_benchmark(parser.parse_args())
    print_header("Four images", "Seconds", "Other build", "Speedup", "Peak GB", "Other build")
    for name in (
        *TORCHVISION_MODELS,
        *TRANSFORMER_BUILDERS,
        TRAINING_PREFIX + RESNET,
        TRAINING_PREFIX + DETR,
    ):
        if not matches_any(name, args.models):
            continue
        model_name, workers = name.removeprefix(TRAINING_PREFIX), {}
        with tempfile.TemporaryDirectory() as directory:
            if model_name in TORCHVISION_MODELS:
                write_weights(Path(directory), model_name)
            for build, python in {"current": sys.executable, "other": args.other}.items():
                model_path = Path(directory, f"{build}.safetensors")
                converter = Worker(make_conversion_run, model_name, model_path, python=python)
                converter()
                converter.stop()
                workers[build] = Worker(
                    make_timed_run, name, model_path, args.threads, python=python
                )
            current, other = benchmark_interleaved(workers, args.rounds).values()
        peaks = (f"{worker.stop():.2f}" for worker in workers.values())
        print_row(name, current.format(1), other.format(1), other.format_ratio(current), *peaks)


if __name__ == "__main__":
    main()
