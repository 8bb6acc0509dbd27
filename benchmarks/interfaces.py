"""Python, the commands, C++ and C on small and large inputs, compared with OpenVINO and OpenCV.

Every model is a YOLO11n in float32. The baseline gets a static model for the input's rectangle and
a cache of its compiled form, and runs in Python. A command's time includes the start of its
process. The fine-tuning epoch needs `NOPAD_DATA`. `NOPAD_BENCH_CACHE` caches the exports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

import nopad
from finetuning import train_and_evaluate
from harness import (
    Run,
    Size,
    Timing,
    benchmark_interleaved,
    make_parser,
    matches_any,
    open_cache_directory,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad._serialization.files import serialize_model_file
from nopad._serialization.onnx_import import import_onnx
from openvino_yolo import SCORE_THRESHOLD, Array, OpenVinoYolo, Task
from small_baselines import CORE, add_openvino_preprocessing
from small_exports import (
    ORIENTED_BOX_MODEL,
    SEGMENTATION_MODEL,
    get_onnx_path,
    load_sample_images,
    make_static_model,
)

# This import follows that of small_baselines, which disables OpenVINO's telemetry.
import openvino  # isort: skip

MODEL_NAMES = {"detect": "YOLO11n", "segment": SEGMENTATION_MODEL, "obb": ORIENTED_BOX_MODEL}
PROGRAMS = {"C++": "time_cpp_api", "C": "time_c_api"}
BASELINE, REDUCED_BASELINE = "OpenVINO", "OpenVINO, reduced decoding"
LOADING, FINE_TUNING = "Loading a model", "A fine-tuning epoch"


@dataclass(frozen=True)
class Workload:
    task: Task
    image_size: Size
    input_size: Size  # the image's size after resizing and padding
    call_count: int  # calls in one timed sample, so that caches are warm and other threads are idle
    file_count: int = 1  # If it exceeds 1, Python gets the files and not decoded pixels.
    includes_bgr: bool = False  # whether to also time Python on OpenCV's channel order


WORKLOADS = {
    "A 160-pixel image": Workload("detect", (120, 160), (128, 160), call_count=20),
    "A 4K frame": Workload("detect", (2160, 3840), (384, 640), 4, includes_bgr=True),
    "16 JPEGs of 12 megapixels": Workload("detect", (3000, 4000), (480, 640), 1, file_count=16),
    "Masks": Workload("segment", (480, 640), (480, 640), call_count=3),
    "Oriented boxes": Workload("obb", (480, 640), (480, 640), call_count=4),
}


class Inputs:
    """Writes a workload's models and images into `directory`."""

    def __init__(self, workload: Workload, cache_directory: Path, directory: Path) -> None:
        name = MODEL_NAMES[workload.task]
        self.workload, self.max_size = workload, max(workload.input_size)
        self.onnx_path = get_onnx_path(name, cache_directory)
        self.static_onnx_path = directory / "static.onnx"
        self.static_onnx_path.write_bytes(make_static_model(self.onnx_path, *workload.input_size))
        self.openvino_path = directory / "model.xml"
        openvino.save_model(self.read_static_onnx(), self.openvino_path, compress_to_fp16=False)
        self.model_path = directory / "model.safetensors"
        self.model_path.write_bytes(serialize_model_file(import_onnx(self.onnx_path, "detector")))

        self.image_directory, self.json_path = directory / "images", directory / "results.json"
        self.image_directory.mkdir()
        self.image_paths = [
            self.image_directory / f"{index:02}.jpg" for index in range(workload.file_count)
        ]
        samples = load_sample_images([workload.image_size] * workload.file_count)
        jpegs = [encode_jpeg(sample.permute(1, 2, 0).numpy()) for sample in samples]
        for index, path in enumerate(self.image_paths):
            path.write_bytes(jpegs[index % len(jpegs)])
        self.image = nopad.read_image(self.image_paths[0]).permute(1, 2, 0).numpy()
        self.raw_image_path = directory / "image.rgb"
        self.image.tofile(self.raw_image_path)

    def read_static_onnx(self) -> openvino.Model:
        name = MODEL_NAMES[self.workload.task]
        return add_openvino_preprocessing(name, CORE.read_model(self.static_onnx_path))


def encode_jpeg(image: Array) -> bytes:
    """Add sensor noise, without which an upscaled image decodes faster than a photograph."""
    noisy = cv2.add(image, np.random.default_rng(0).integers(0, 12, image.shape, np.uint8))
    return bytes(cv2.imencode(".jpg", noisy[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])[1])


@contextmanager
def start_program(path: Path, mode: str, inputs: Inputs, thread_count: int) -> Iterator[Run]:
    """Yield a function that makes the program run one sample, and returns its detection count."""
    sizes = (*inputs.workload.image_size, inputs.max_size, thread_count)
    command = list(map(str, [path, mode, inputs.model_path, inputs.raw_image_path, *sizes]))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run_sample() -> int:
            assert process.stdin
            assert process.stdout
            process.stdin.write(b"%d\n" % inputs.workload.call_count)
            process.stdin.flush()
            return int(process.stdout.readline())

        yield run_sample


def report_runs(
    title: str, runs: Mapping[str, Run], columns: list[str], round_count: int, call_count: int = 1
) -> None:
    """Print the baseline's time, and each column's time and speedup."""
    timings = benchmark_interleaved(runs, round_count)
    for baseline in (name for name in (BASELINE, REDUCED_BASELINE) if name in timings):
        cells = {
            name: f"{timing.format(call_count * 1e-3)}, {timings[baseline].format_ratio(timing)}"
            for name, timing in timings.items()
        }
        print_row(
            title if baseline == BASELINE else "The same, if OpenCV decodes at 1/4 size",
            timings[baseline].format(call_count * 1e-3),
            *(cells.get(name, "") for name in columns),
        )


def report_calls(
    title: str,
    inputs: Inputs,
    calls: Mapping[str, Callable[[], int]],
    program_mode: str | None,
    args: argparse.Namespace,
) -> None:
    """Time `calls`, which return a detection count, and the programs in `program_mode`."""
    call_count = inputs.workload.call_count

    def call_repeatedly(call: Callable[[], int]) -> int:
        return [call() for _ in range(call_count)][-1]

    runs: dict[str, Run] = {name: partial(call_repeatedly, call) for name, call in calls.items()}
    with ExitStack() as stack:
        if program_mode:
            for name, file_name in PROGRAMS.items():
                program = start_program(
                    args.programs / file_name, program_mode, inputs, args.threads
                )
                runs[name] = stack.enter_context(program)
        # OpenCV rounds resized pixels to uint8, and its rotated NMS uses another IoU.
        counts = {name: run() for name, run in runs.items() if name != REDUCED_BASELINE}
        if max(counts.values()) - min(counts.values()) > 2 + counts[BASELINE] / 5:
            raise SystemExit(f"{title}: the detection counts differ: {counts}")
        round_count = args.rounds if inputs.workload.file_count == 1 else args.slow_rounds
        row_title = f"{title}: {counts['Python']} detections"
        report_runs(row_title, runs, ["Python", *PROGRAMS], round_count, call_count)


def report_detection(title: str, inputs: Inputs, args: argparse.Namespace) -> None:
    detector = nopad.Detector(inputs.model_path, max_size=inputs.max_size)
    task, stream_count = inputs.workload.task, min(inputs.workload.file_count, args.threads)
    baseline = OpenVinoYolo(inputs.openvino_path, task, CORE, args.threads, stream_count)
    if inputs.workload.file_count == 1:
        calls = {
            BASELINE: lambda: len(baseline(inputs.image)["scores"]),
            "Python": lambda: len(detector(inputs.image)[0]["scores"]),
        }
        report_calls(title, inputs, calls, "detect", args)
        if inputs.workload.includes_bgr:
            frame = np.ascontiguousarray(inputs.image[..., ::-1])
            calls = {
                BASELINE: lambda: len(baseline(frame, is_bgr=True)["scores"]),
                "Python": lambda: len(detector(frame[..., ::-1])[0]["scores"]),
            }
            report_calls(f"{title} in BGR", inputs, calls, None, args)
        return
    paths = inputs.image_paths
    calls = {
        BASELINE: lambda: sum(len(x["scores"]) for x in baseline.detect_files(paths)),
        REDUCED_BASELINE: lambda: sum(len(x["scores"]) for x in baseline.detect_files(paths, True)),
        "Python": lambda: sum(len(x["scores"]) for x in detector(paths)),
    }
    report_calls(title, inputs, calls, None, args)  # C++ and C take only decoded pixels.


def report_loading(inputs: Inputs, args: argparse.Namespace) -> None:
    """Time each load with one inference, since a runtime may defer work to its first call."""

    def load_nopad(path: Path) -> int:
        return len(nopad.Detector(path)(inputs.image)[0]["scores"])

    def load_openvino(model: Path | openvino.Model) -> int:
        return len(OpenVinoYolo(model, "detect", CORE, args.threads)(inputs.image)["scores"])

    calls: dict[str, Callable[[], int]] = {
        BASELINE: lambda: load_openvino(inputs.read_static_onnx()),
        "Python": partial(load_nopad, inputs.onnx_path),
    }
    report_calls("Loading an ONNX file, and one image", inputs, calls, None, args)
    calls = {
        BASELINE: partial(load_openvino, inputs.openvino_path),
        "Python": partial(load_nopad, inputs.model_path),
    }
    report_calls("Loading a converted file, and one image", inputs, calls, "load", args)


def report_commands(title: str, inputs: Inputs, args: argparse.Namespace) -> None:
    flags = [inputs.image_directory, f"--json={inputs.json_path}", f"--threads={args.threads}"]
    nopad_flags = [
        f"--model={inputs.model_path}",
        f"--max-size={inputs.max_size}",
        f"--threshold={SCORE_THRESHOLD}",
    ]
    baseline = [
        sys.executable,
        Path(__file__).with_name("openvino_yolo.py"),
        f"--model={inputs.openvino_path}",
        f"--task={inputs.workload.task}",
    ]
    commands = {
        BASELINE: baseline,
        "nopad detect": [Path(sys.executable).with_name("nopad"), "detect", *nopad_flags],
        "nopad-detect": [Path(sys.executable).with_name("nopad-detect"), *nopad_flags],
    }
    if inputs.workload.file_count > 1:
        commands[REDUCED_BASELINE] = [*baseline, "--reduced"]

    def run_command(command: list[object]) -> None:
        inputs.json_path.unlink(missing_ok=True)
        subprocess.run(list(map(str, [*command, *flags])), check=True, stdout=subprocess.DEVNULL)

    runs = {name: partial(run_command, command) for name, command in commands.items()}
    report_runs(title, runs, ["nopad detect", "nopad-detect"], args.slow_rounds)


def report_fine_tuning(thread_count: int) -> None:
    """Time one run of each trainer, from reading the labels to the last checkpoint."""
    weights = Path(os.environ["NOPAD_DATA"], "models/yolov5n.onnx")
    train_args = [f"--weights={weights}", "--max-size=320", "--epochs=1"]
    timings = []
    for is_baseline in (True, False):
        os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(is_baseline))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            arguments = ("pennfudan", train_args, is_baseline, 0, thread_count)
            timings.append(Timing([pool.submit(train_and_evaluate, *arguments).result()[0]]))
    print_header(FINE_TUNING, "YOLOv5's trainer, seconds", "nopad, seconds", "Speedup")
    seconds = (f"{timing.median:.1f}" for timing in timings)
    print_row("YOLOv5n at 320, on 120 images", *seconds, timings[0].format_ratio(timings[1]))


def main() -> None:
    parser = make_parser(__doc__, repeat_count=7, filters=["--workloads", "--tables"])
    parser.add_argument(
        "--slow-rounds", type=int, default=2, help="timed repetitions of commands and directories"
    )
    parser.add_argument(
        "--programs",
        type=Path,
        default=Path(__file__).parents[1] / "build/benchmarks",
        help="the directory of time_cpp_api and time_c_api",
    )
    args = set_up_benchmark(parser.parse_args())
    cv2.setNumThreads(args.threads)
    print("A cell has nopad's milliseconds, and its speedup over the baseline.")
    with open_cache_directory() as cache_directory, tempfile.TemporaryDirectory() as directory:

        def make_inputs(workload: Workload) -> Inputs:
            return Inputs(workload, cache_directory, Path(tempfile.mkdtemp(dir=directory)))

        inputs_by_title = {
            title: make_inputs(workload)
            for title, workload in WORKLOADS.items()
            if matches_any(title, args.workloads)
        }
        if matches_any("Calls", args.tables):
            print_header("Calls", "OpenVINO, ms", "Python", *PROGRAMS)
            for title, inputs in inputs_by_title.items():
                report_detection(title, inputs, args)
            if matches_any(LOADING, args.workloads):
                report_loading(make_inputs(Workload("detect", (480, 640), (480, 640), 1)), args)
        if matches_any("Commands", args.tables):
            print_header("Commands", "OpenVINO, ms", "`nopad detect`", "`nopad-detect`")
            for title, inputs in inputs_by_title.items():
                report_commands(title, inputs, args)
    is_selected = matches_any(FINE_TUNING, args.workloads) and matches_any(FINE_TUNING, args.tables)
    if is_selected and "NOPAD_DATA" in os.environ:
        report_fine_tuning(args.threads)


if __name__ == "__main__":
    main()
