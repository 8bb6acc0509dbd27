"""The resident memory that a small model adds to a process, over a long run.

Each converted model runs in its own process. small_models.py describes `NOPAD_DATA` and
`NOPAD_BENCH_CACHE`.
"""

import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import nopad
from harness import (
    make_parser,
    matches_any,
    open_cache_directory,
    print_header,
    print_row,
    read_memory_bytes,
    set_up_benchmark,
)
from small_exports import get_onnx_path, list_detector_names, load_sample_images


def measure_added_memory(model_path: Path, counts: list[int], thread_count: int) -> list[float]:
    """Return the added MB after each of `counts` images of 64 to 1,000 pixels per dimension."""
    torch.set_num_threads(thread_count)
    image = load_sample_images([(1000, 1000)])[0].permute(1, 2, 0).contiguous().numpy()
    rng, added, initial_bytes = random.Random(0), [], read_memory_bytes("VmRSS")
    detector = nopad.Detector(model_path)
    for count in range(1, counts[-1] + 1):
        detector(image[: rng.randint(64, 1000), : rng.randint(64, 1000)])
        if count in counts:
            added.append((read_memory_bytes("VmRSS") - initial_bytes) / 1e6)
    return added


def main() -> None:
    parser = make_parser(__doc__, repeat_count=1, filters=["--models"])
    parser.add_argument("--images", type=int, nargs="+", default=[100, 1000, 10_000])
    args = set_up_benchmark(parser.parse_args())
    print_header("Added resident MB", *(f"After {count:,} images" for count in args.images))
    with open_cache_directory() as directory:
        for name in list_detector_names():
            if not matches_any(name, args.models):
                continue
            model_path = directory / f"{name}.safetensors"
            command = [
                "-m",
                "nopad",
                "convert",
                str(get_onnx_path(name, directory)),
                "--output",
                str(model_path),
            ]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                added = process.submit(
                    measure_added_memory, model_path, args.images, args.threads
                ).result()
            print_row(name, *(f"{megabytes:.0f}" for megabytes in added))


if __name__ == "__main__":
    main()
