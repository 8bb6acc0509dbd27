"""Measure a model's COCO box, mask and keypoint AP, overall and for each class."""

import argparse
from pathlib import Path

from nopad import _C
from nopad._data.labels import FORMATS
from nopad._engine import PRECISIONS
from nopad._evaluation.evaluation import REPORT_FILE, run_evaluation
from nopad._evaluation.metrics import Evaluation
from nopad._evaluation.report import format_metric, list_class_metrics
from nopad._utils import arguments
from nopad._utils.arguments import Flag, parse_fraction, parse_non_negative_int
from nopad._utils.input_arguments import add_input_flags
from nopad._utils.outputs import print_line, reserve_stdout

_FLAGS = {
    "data": arguments.DATA,
    "val_fraction": Flag(parse_fraction, "X", "evaluate on the images that nopad train holds out"),
    "images": Flag(Path, "DIR"),
    "annotations": Flag(Path, "PATH", FORMATS),
    "skip_bad_files": arguments.SKIP_BAD_FILES,
    "crowds_as_objects": arguments.CROWDS_AS_OBJECTS,
    "json": Flag(_C.resolve_output_path, "FILE", "also write the metrics here, or - for stdout"),
    "report": Flag(Path, "DIR", f"write {REPORT_FILE}: curves, confusion matrix and worst images"),
    "class_names": Flag(str, "NAME", "in label order, or one file (default: the model's)", "+"),
    "classes": Flag(str, "NAME", "detect and evaluate only these classes", "+"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_flag(parser)
    for name, flag in _FLAGS.items():
        flag.add_to(parser, name)
    add = parser.add_argument
    add("--seed", type=parse_non_negative_int, default=0, metavar="N", help="for --val-fraction")
    add("--split", choices=("train", "val", "test"), help="the split of --data (default: val)")
    add("--class-agnostic-nms", action="store_true", default=None, help="apply NMS across classes")
    add("--against", choices=PRECISIONS, help="use this precision's detections as the labels")
    add_input_flags(parser)
    arguments.add_tile_flags(parser)
    arguments.add_precision_flag(parser)
    arguments.add_device_flag(parser)


def run(flags: argparse.Namespace) -> int:
    with reserve_stdout(flags.json):
        keywords = {name: value for name, value in vars(flags).items() if name != "run"}
        if evaluation := run_evaluation(**keywords):
            _print_metrics(evaluation)
    return 0


def _print_metrics(evaluation: Evaluation) -> None:
    for name, value in evaluation.means.items():
        print_line(f"{name:20}{'no such objects' if value is None else f'{value:.3f}'}")
    print_line(f"{'threshold':20}{format_metric(evaluation.threshold)}")
    for precision, milliseconds in evaluation.milliseconds.items():
        print_line(f"{precision:20}{milliseconds:.1f} ms for an image")
    if not (rows := list_class_metrics(evaluation)):
        return
    columns = [key for key in rows[0][1] if key != "threshold"]
    print_line("\n" + "".join(f"{key:>{max(len(key), 5) + 2}}" for key in columns) + "  class")
    for name, row in rows:
        cells = "".join(f"{format_metric(row[key]):>{max(len(key), 5) + 2}}" for key in columns)
        print_line(f"{cells}  {name if name.isprintable() else repr(name)}")
