"""The harness of all benchmarks: arguments, interleaved timing, worker processes and tables."""

import argparse
import importlib
import inspect
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Run = Callable[[], Any]
Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def format(self, unit_seconds: float = 1e-3) -> str:
        """Format the median and half the interquartile range (the full range below 5 samples)."""
        ordered, trim_count = sorted(self.seconds), (len(self.seconds) - 1) // 4
        spread = (ordered[-1 - trim_count] - ordered[trim_count]) / 2 / self.median
        rounded_median = float(f"{self.median / unit_seconds:.3g}")
        return f"{rounded_median:g} ±{spread:.0%}"

    def format_ratio(self, denominator: "Timing") -> str:
        return f"{self.median / denominator.median:.2f}x"


def benchmark_interleaved(
    implementations: Mapping[str, Run], repeat_count: int, after_warm_up: Run = lambda: None
) -> dict[str, Timing]:
    """Time `implementations` in round-robin order, so that machine noise affects all equally."""
    timings = {name: Timing([]) for name in implementations}
    for iteration in range(repeat_count + 1):
        for name, run in implementations.items():
            start_time = time.perf_counter()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            if iteration > 0:
                timings[name].seconds.append(time.perf_counter() - start_time)
        if iteration == 0:
            after_warm_up()
    return timings


def make_parser(
    description: str | None, repeat_count: int, filters: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Return a parser of the common flags. Each of `filters` adds a flag for `matches_any`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=repeat_count, help="timed repetitions")
    for flag in filters:
        parser.add_argument(flag, nargs="*", default=[""], help="substrings of the names to run")
    return parser


def matches_any(name: object, substrings: Sequence[str]) -> bool:
    return any(substring in str(name) for substring in substrings)


def set_up_benchmark(args: argparse.Namespace) -> argparse.Namespace:
    """Seed torch, apply `args.threads`, print the hardware, and return `args`."""
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    if args.device.type == "cuda":
        hardware = torch.cuda.get_device_name(args.device)
    else:
        # /proc/cpuinfo has no model name on Arm.
        listing = subprocess.check_output("lscpu", env=os.environ | {"LC_ALL": "C"}, text=True)
        names = re.findall(r"^ *Model name: *(.*)", listing, re.MULTILINE)
        hardware = ", ".join([*names, torch.backends.cpu.get_cpu_capability()])
    print(f"{hardware}, {args.threads} threads, torch {torch.__version__}")
    return args


@contextmanager
def open_cache_directory() -> Iterator[Path]:
    """Yield the directory in NOPAD_BENCH_CACHE, or else a temporary one."""
    with tempfile.TemporaryDirectory() as temp_directory:
        yield Path(os.environ.get("NOPAD_BENCH_CACHE", temp_directory))


def read_memory_bytes(field: str, pid: int | str = "self") -> int:
    """Read `field` from a process's status: VmRSS for resident memory, or VmHWM for its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def make_onnx_session(model: Path | bytes, thread_count: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    # Idle threads would otherwise spin while the next implementation is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


class Worker:
    """A subprocess that calls `factory(*args)` once, and the returned function on each call.

    A separate process has its own peak memory and environment, and may use another `python`.
    """

    def __init__(
        self,
        factory: Callable[..., Run],
        *args: object,
        python: str = sys.executable,
        use_huge_pages: bool = False,
    ) -> None:
        self.process = subprocess.Popen(
            [python, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"THP_MEM_ALLOC_ENABLE": str(int(use_huge_pages))},
        )
        self.request: object = (Path(inspect.getfile(factory)).stem, factory.__name__, args)
        self.result: Any = None

    def __call__(self) -> None:
        assert self.process.stdin
        assert self.process.stdout
        pickle.dump(self.request, self.process.stdin)
        self.process.stdin.flush()
        self.request, self.result = None, pickle.load(self.process.stdout)

    def stop(self) -> float:
        """End the process, and return its peak resident memory in GB, torch included."""
        peak_bytes = read_memory_bytes("VmHWM", self.process.pid)
        self.process.communicate()
        return peak_bytes / 1e9


def _serve_worker_requests() -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # anything that the benchmark prints goes to stderr
    module_name, factory_name, args = pickle.load(sys.stdin.buffer)
    run = getattr(importlib.import_module(module_name), factory_name)(*args)
    while True:
        pickle.dump(run(), responses)
        responses.flush()
        try:
            pickle.load(sys.stdin.buffer)
        except EOFError:
            return


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_timings(title: str, timings: Mapping[str, Timing]) -> None:
    """Print a table of each time in milliseconds, and of its ratio to the first."""
    first_name = next(iter(timings))
    print_header(title, "ms", f"Ratio to {first_name}")
    for name, timing in timings.items():
        print_row(name, timing.format(), timing.format_ratio(timings[first_name]))


if __name__ == "__main__":
    _serve_worker_requests()
