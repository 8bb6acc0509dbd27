"""Find objects in images and videos."""

import argparse
import os
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from nopad import _C
from nopad._cli.videos import process_video
from nopad._data.class_names import fold_text
from nopad._detector import Detector
from nopad._images.decoding import decode_file
from nopad._images.files import (
    UnreadableImageError,
    draw_box_labels,
    encode_jpeg,
    wrap_decoding_errors,
)
from nopad._utils.arguments import (
    MAX_SIZE_HELP,
    add_device_flag,
    add_model_flag,
    add_precision_flag,
    add_tile_flags,
    get_model_path,
    parse_positive_int,
    read_yaml_names,
)
from nopad._utils.distributed import init_distributed
from nopad._utils.outputs import print_line, reserve_stdout
from nopad._utils.progress import Progress

_ENTRIES_PER_MESSAGE = 256


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "images", nargs="*", type=Path, help="images, videos, directories, or - for a list on stdin"
    )
    add_model_flag(parser)
    for flag in _C.get_detect_flags():
        add(
            flag.name,
            action="extend" if flag.is_list else "store",
            nargs="+" if flag.is_list else 1,
            type=Path if flag.metavar in ("FILE", "DIR") else str,
            default=[],
            choices=flag.choices or None,
            dest=flag.name,
            metavar=flag.metavar or None,
            help=flag.help,
        )
    add(
        "--class-agnostic-nms",
        action="store_const",
        const=True,
        help="let a box suppress those of other classes too",
    )
    add("--recursive", action="store_true", help="also search subdirectories for images")
    add(
        "--nms-threshold",
        type=float,
        metavar="X",
        help="the NMS IoU threshold (default: the model's)",
    )
    add(
        "--min-size",
        type=parse_positive_int,
        metavar="N",
        help="the short side after resizing (default: the model's)",
    )
    add("--max-size", type=parse_positive_int, metavar="N", help=MAX_SIZE_HELP)
    add(
        "--threshold",
        type=float,
        help="the minimum score (default: the best one from training, or else 0.5; "
        "the JSON also has lower scores)",
    )
    add_tile_flags(parser)
    add("--batch-pixels", type=parse_positive_int, help="the number of pixels in a batch")
    add(
        "--threads",
        type=parse_positive_int,
        help="inference threads (default: one for each available core)",
    )
    add_precision_flag(parser)
    add_device_flag(parser)
    add("--profile", action="store_true", help="print the time of each layer on stderr")


def run(args: argparse.Namespace) -> int:
    options = _build_options(args)
    with (
        reserve_stdout(options.json_path),
        init_distributed(args.device) as distributed,
        TemporaryDirectory() as temp_directory,
    ):
        detector = Detector(
            args.model,
            device=distributed.device,
            precision=args.precision,
            threads=args.threads,
            batch_pixels=args.batch_pixels,
            score_threshold=args.threshold,
            nms_threshold=args.nms_threshold,
            min_size=args.min_size,
            max_size=args.max_size,
            tile=args.tile,
            detections_per_image=args.detections_per_image,
            class_names=options.class_names or None,
            class_agnostic_nms=args.class_agnostic_nms,
            mean=options.mean or None,
            std=options.std or None,
            channel_order=cast(Literal["rgb", "bgr"] | None, options.channel_order),
        ).native
        detector = options.configure_detector(detector)
        options.shard_index, options.shard_count = distributed.rank, distributed.size
        if options.json_path and not distributed.is_main_process:
            options.json_path = Path(temp_directory, "shard.json")
        profile = _C.Profile(distributed.device) if args.profile else None
        json_writer = _C.open_outputs(detector, options)
        try:
            failure_count = _detect_files(detector, options, json_writer)
            if options.json_path and distributed.is_main_process:
                _receive_shards(json_writer, distributed.size)
            json_writer.finish()
        except KeyboardInterrupt:
            temp_path = json_writer.abort()
            if temp_path and distributed.is_main_process:
                print(f"Interrupted. The partial results are in {temp_path}", file=sys.stderr)
            raise
        finally:
            json_writer.abort()
        if profile and distributed.is_main_process:
            print(profile.format_table(), end="", file=sys.stderr)
        if options.json_path and not distributed.is_main_process:
            _send_shard(options.json_path)
        # Wait for all ranks first: torchrun kills the others as soon as one rank exits with 1.
        return 1 if any(distributed.gather(failure_count)) else 0


def _build_options(args: argparse.Namespace) -> _C.DetectOptions:
    options = _C.DetectOptions()
    options.images, options.model_path = args.images, get_model_path(args.model)
    options.threshold, options.detections_per_image = args.threshold, args.detections_per_image
    options.batch_pixels, options.threads = args.batch_pixels, args.threads
    options.fold_text, options.read_yaml_names = fold_text, read_yaml_names
    # `command_line` identifies a resumable run. Omit functions, whose repr has a varying address.
    values = {name: value for name, value in vars(args).items() if not callable(value)}
    options.command_line = ascii(values)
    # The values are passed as bytes, because a file name among them need not be UTF-8.
    values_by_flag = {
        flag.name: list(map(os.fsencode, values[flag.name])) for flag in _C.get_detect_flags()
    }
    options.parse_flags(values_by_flag)  # type: ignore[arg-type]
    if Path("-") in options.images and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("several processes cannot share a list on the standard input")
    options.find_files(args.recursive)
    return options


def _detect_files(
    detector: _C.Detector, options: _C.DetectOptions, json_writer: _C.JsonResultWriter
) -> int:
    with Progress(len(options.files) // options.shard_count) as progress:

        def log_progress(result: bytes, diagnostic: bytes) -> None:
            if diagnostic:
                _log_warning(diagnostic)
            if result:
                with tqdm.external_write_mode():
                    print_line(result.decode(errors="replace"))
            progress.update()

        decode = partial(_decode_image, channel_count=detector.channel_count())
        video_callback = partial(process_video, detector, options, json_writer)
        callbacks = _C.IoCallbacks(
            decode, _encode_image, log_progress, _log_warning, video_callback
        )
        return _C.detect_files(detector, options, callbacks, json_writer)


def _log_warning(message: bytes) -> None:
    with tqdm.external_write_mode():
        print(message.decode(errors="replace"), file=sys.stderr)


def _decode_image(file: Path, channel_count: int) -> _C.RawImage:
    try:
        with wrap_decoding_errors(file):
            return decode_file(file, channel_count).to_raw_image()
    except UnreadableImageError as error:
        raise ValueError(error.reason) from error  # the caller adds the file name


def _encode_image(pixels: Tensor, box_labels: list[_C.BoxLabel]) -> bytes:
    try:
        return encode_jpeg(draw_box_labels(pixels, box_labels))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot draw the image: {error}") from error


def _send_shard(json_path: Path) -> None:
    """Send this rank's JSON entries (one per line) to rank 0, followed by an empty list."""
    with json_path.open("rb") as lines:
        entries = (line.rstrip(b",\n") for line in lines if line.startswith(b"{"))
        while entry_batch := list(islice(entries, _ENTRIES_PER_MESSAGE)):
            dist.send_object_list([entry_batch], 0)
    dist.send_object_list([[]], 0)


def _receive_shards(json_writer: _C.JsonResultWriter, world_size: int) -> None:
    for rank in range(1, world_size):
        while entries := _receive_entries(rank):
            for entry in entries:
                json_writer.add_entry(entry)


def _receive_entries(rank: int) -> list[bytes]:
    buffer: list[list[bytes]] = [[]]
    dist.recv_object_list(buffer, rank)
    return buffer[0]
