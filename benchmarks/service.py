"""Startup time, deployed size, threading modes and long-run memory of the default model."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import skimage
import torch
from torch import Tensor

import nopad
from harness import (
    benchmark_interleaved,
    make_parser,
    print_header,
    print_row,
    read_memory_bytes,
    set_up_benchmark,
)
from workload import make_images

NOPAD_DETECT = Path(sys.executable).with_name("nopad-detect")
IMAGE_PATH = Path(skimage.__file__).with_name("data") / "astronaut.png"


def report_startup(repeat_count: int) -> None:
    commands = {
        "nopad-detect": [str(NOPAD_DETECT), str(IMAGE_PATH)],
        "nopad detect": [str(NOPAD_DETECT.with_name("nopad")), "detect", str(IMAGE_PATH)],
    }
    runs = {
        name: lambda command=command: subprocess.run(command, check=True, capture_output=True)
        for name, command in commands.items()
    }
    print_header("From process start to the first result", "seconds")
    for name, timing in benchmark_interleaved(runs, repeat_count).items():
        print_row(name, timing.format(1))


def report_size() -> None:
    library = Path(nopad._C.default_model_path()).with_name("libnopad.so")
    listing = subprocess.run(["ldd", library], check=True, capture_output=True, text=True).stdout
    dependencies = {
        Path(name).resolve() for name in re.findall(r"=> (\S*site-packages\S*)", listing)
    }
    print_header("Deployed", "MB")
    for name, files in (
        ("libnopad.so", [library]),
        ("the default model", [Path(nopad._C.default_model_path())]),
        (f"the {len(dependencies)} torch libraries that it loads", dependencies),
    ):
        print_row(name, f"{sum(file.stat().st_size for file in files) / 1e6:.1f}")


def report_threading(thread_count: int, repeat_count: int) -> None:
    images = [image.mul(255).byte() for image in make_images([(480, 640)] * 8 * thread_count)]
    multithreaded, single_threaded = nopad.Detector(threads=thread_count), nopad.Detector(threads=1)
    with ThreadPoolExecutor(thread_count) as pool:
        runs = {
            f"One image at a time, on {thread_count} threads": lambda: [
                *map(multithreaded, images)
            ],
            f"One batch, on {thread_count} threads": lambda: multithreaded(images),
            f"{thread_count} callers, on one thread each": lambda: [
                *pool.map(single_threaded, images)
            ],
        }
        timings = benchmark_interleaved(runs, repeat_count)
    print_header("Threading mode", "ms per image", "latency, ms")
    for (name, timing), concurrency in zip(
        timings.items(), (1, len(images), thread_count), strict=True
    ):
        print_row(
            name, timing.format(len(images) * 1e-3), timing.format(len(images) / concurrency * 1e-3)
        )


def report_soak(count: int) -> None:
    detector = nopad.Detector(threads=1, score_threshold=0)
    full_image = make_images([(1000, 1000)])[0].mul(255).byte()

    def hash_detections(image: Tensor) -> bytes:
        (result,) = detector([image])
        return sha256(b"".join(x.numpy().tobytes() for x in result.values())).digest()

    def hash_random_crop(seed: int) -> bytes:
        rng = random.Random(seed)
        return hash_detections(full_image[:, : rng.randint(1, 1000), : rng.randint(1, 1000)])

    warm_up_count = count // 10
    with ThreadPoolExecutor(4) as pool:
        concurrent_hashes = list(pool.map(hash_random_crop, range(warm_up_count)))
        before = read_memory_bytes("VmRSS") / 1e6
        concurrent_hashes += pool.map(hash_random_crop, range(warm_up_count, count))
        after = read_memory_bytes("VmRSS") / 1e6
    if concurrent_hashes != [hash_random_crop(seed) for seed in range(count)]:
        raise SystemExit(
            "the results of four concurrent callers differ from the sequential results"
        )
    print_header("One Detector, four callers", "resident MB", "growth")
    print_row(f"after {warm_up_count} images", f"{before:.0f}", "")
    print_row(f"after {count} images", f"{after:.0f}", f"{after / before - 1:.1%}")
    print_header("Extreme sizes", "detections")
    for height, width in ((1, 1), (2, 2000), (5792, 8688)):
        image = torch.nn.functional.interpolate(full_image[None], (height, width))[0]
        print_row(f"{height} x {width}", str(len(detector([image])[0]["scores"])))


def main() -> None:
    parser = make_parser(__doc__, repeat_count=5)
    parser.add_argument("--images", type=int, default=2000)
    args = set_up_benchmark(parser.parse_args())
    report_startup(args.rounds)
    report_size()
    report_threading(args.threads, args.rounds)
    report_soak(args.images)


if __name__ == "__main__":
    main()
