"""Time and memory of the commands on very large images, and on long videos."""

import io
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import skimage
from PIL import Image

import nopad
from harness import (
    Run,
    benchmark_interleaved,
    make_parser,
    print_header,
    print_row,
    print_timings,
    read_memory_bytes,
    set_up_benchmark,
)
from nopad._cli.main import main as run_command
from nopad._video.reader import VideoReader

NOPAD_DETECT = Path(sys.executable).with_name("nopad-detect")
TILE_SIZE, FRAME_SIZE = 512, (640, 480)


def measure_command(*command: object) -> tuple[float, float]:
    """Run `command`, and return its seconds and its peak resident GB."""
    start_time, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                peak = read_memory_bytes("VmHWM", process.pid)
            time.sleep(0.05)
    if process.returncode != 0:
        raise SystemExit(f"{command[0]} failed")
    return time.perf_counter() - start_time, peak / 1e9


def report_images(directory: Path) -> None:
    print_header(f"nopad-detect --tile {TILE_SIZE}", "Seconds", "Per megapixel", "Peak GB")
    image = np.array(Image.fromarray(skimage.data.astronaut()).resize((300, 300)))
    for megapixels in (20, 200):
        size = round((megapixels * 1e6) ** 0.5)
        pixels = np.pad(image, [(0, size - len(image))] * 2 + [(0, 0)], "symmetric")
        Image.fromarray(pixels).save(directory / "large.jpg")
        seconds, peak = measure_command(
            NOPAD_DETECT,
            "--tile",
            TILE_SIZE,
            "--json",
            directory / "detections.json",
            directory / "large.jpg",
        )
        print_row(
            f"{megapixels} megapixels",
            f"{seconds:.1f}",
            f"{seconds / megapixels:.3f}",
            f"{peak:.2f}",
        )


def write_video(path: Path, frame_count: int) -> Path:
    image = Image.fromarray(skimage.data.astronaut()).resize((900, 900))
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 25, {"preset": "veryfast"})
        stream.width, stream.height = FRAME_SIZE
        for index in range(frame_count):
            x = abs(index % 500 - 250)
            frame = image.crop((x, 0, x + FRAME_SIZE[0], FRAME_SIZE[1]))
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return path


def report_video(directory: Path, repeat_count: int) -> None:
    detect_args = ["detect", "--format", "jsonl", "--json", str(directory / "detections.jsonl")]
    print_header(f"nopad detect, H.264 of {FRAME_SIZE[0]} x {FRAME_SIZE[1]}", "Peak GB")
    for frame_count in (100, 1000):
        video = write_video(directory / "clip.mp4", frame_count)
        print_row(
            f"{frame_count} frames",
            f"{measure_command(NOPAD_DETECT.with_name('nopad'), *detect_args, video)[1]:.3f}",
        )
    frames = [frame.pixels for frame in VideoReader(video).read_frames()]
    detector = nopad.Detector().native

    def run_detect(*extra_args: str) -> None:
        with redirect_stdout(io.StringIO()):
            run_command([*detect_args, *extra_args, str(video)])

    runs: dict[str, Run] = {
        "Detector on decoded frames": lambda: [
            detector.detect(frames[start : start + 16]) for start in range(0, len(frames), 16)
        ],
        "The command, after Python has started": run_detect,
        "With --draw": lambda: run_detect("--draw", str(directory / "drawn")),
    }
    print_timings(f"{len(frames)} frames", benchmark_interleaved(runs, repeat_count))


def main() -> None:
    parser = make_parser(__doc__, repeat_count=3)
    parser.add_argument("--only", choices=("images", "video"))
    args = set_up_benchmark(parser.parse_args())
    with TemporaryDirectory() as directory:
        if args.only != "video":
            report_images(Path(directory))
        if args.only != "images":
            report_video(Path(directory), args.rounds)


if __name__ == "__main__":
    main()
