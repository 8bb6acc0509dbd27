import json as json_format
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from nopad import _C
from nopad._data.discovery import find_missing_split, find_splits
from nopad._data.labels import ReadOptions, read_unlabeled
from nopad._data.labels.types import JsonObject
from nopad._data.sources import Source
from nopad._data.splits import hold_out, join_datasets, read_sources
from nopad._detector import Detector
from nopad._engine import PRECISIONS, Precision
from nopad._evaluation.comparison import evaluate_against
from nopad._evaluation.metrics import Evaluation, check_evaluable, evaluate_detector
from nopad._evaluation.report import REPORT_PREFIX, encode_csv, render_report
from nopad._models.conversion import from_torchvision
from nopad._models.model import Model
from nopad._utils.arguments import get_model_path, read_class_names
from nopad._utils.distributed import init_distributed
from nopad._utils.outputs import is_absent_or_starts_with, open_checked_output
from nopad._utils.paths import PathLike

REPORT_FILE, _CLASSES_FILE = "report.html", "classes.csv"
_FILE_PREFIXES = {REPORT_FILE: REPORT_PREFIX, _CLASSES_FILE: "class,AP,"}


def evaluate(model: Any = None, **keywords: Any) -> JsonObject:
    """Return the COCO metrics, overall and under "classes", and the best F1 "threshold".

    `model` is a `Detector`, or anything that `Detector` accepts. The keywords are the flags of
    `nopad evaluate` and the options of `Detector`. Under torchrun, only rank 0 gets the metrics.
    """
    evaluation = run_evaluation(model, **keywords)
    return evaluation.to_json() if evaluation else {}


def run_evaluation(
    model: Any,
    *,
    data: PathLike | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    annotations: PathLike | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    skip_bad_files: bool = False,
    crowds_as_objects: bool = False,
    against: Precision | None = None,  # the precision whose detections are the ground truth
    json: PathLike | None = None,
    report: PathLike | None = None,
    **options: Any,
) -> Evaluation | None:
    if isinstance(model, Detector) and options:
        raise ValueError(f"{min(options)} is given, but a Detector has its own options")
    class_list_files = []
    if (class_names := options.get("class_names")) is not None:
        is_path = isinstance(class_names, str | os.PathLike)
        values = [os.fspath(class_names)] if is_path else list(class_names)
        class_list_files = [Path(value) for value in values if Path(value).is_file()]
        options["class_names"] = class_names if is_path else read_class_names(values)
    if against is not None:
        has_labels = any(value is not None for value in (data, split, annotations, val_fraction))
        _check_comparison(model, against, options.get("precision", "exact"))
        if has_labels or images is None:
            raise ValueError("--against takes a directory as --images, and no labels")
    with (
        init_distributed(torch.device(options.pop("device", "cpu"))) as world,
        ExitStack() as exit_stack,
    ):
        if isinstance(model, torch.nn.Module) and not isinstance(model, Model):
            model = from_torchvision(model)  # the same conversion as in `nopad.train`
        detector = model
        if not isinstance(model, Detector):
            detector = Detector(model, device=world.device, **options)
        native = detector.native
        read_options = ReadOptions(
            native.channel_count(), skip_bad_files, crowds_as_objects, white=native.white()
        )
        if against and images:
            dataset = read_unlabeled(Path(images), read_options)
        else:
            has_keypoints = bool(native.keypoint_count())
            sources = _find_sources(data, split, images, annotations, val_fraction, has_keypoints)
            datasets = read_sources(sources, read_options)
            if val_fraction is None:
                dataset = join_datasets(datasets)
            else:
                _, dataset = hold_out(datasets, val_fraction, seed)
            check_evaluable(native, dataset)
        output_files = _resolve_output_files(json, report)
        input_files = [get_model_path(detector.model_path), *dataset.files, *class_list_files]
        writers = {
            name: exit_stack.enter_context(open_checked_output(file, _C.FileType.TEXT, input_files))
            for name, file in output_files.items()
            if world.is_main_process
        }
        if against:
            options["precision"] = against
            reference = Detector(model, device=world.device, **options)
            evaluation = evaluate_against(detector, reference, dataset, world)
        else:
            evaluation = evaluate_detector(detector, dataset, world)
        if not world.is_main_process:
            return None
        metrics = evaluation.to_json()
        if json:
            writers["json"](json_format.dumps(metrics).encode() + b"\n")
        if report:
            title = str(model) if isinstance(model, str | Path) else "Evaluation"
            writers[REPORT_FILE](render_report(evaluation, title))
            rows = [{"class": name, **row} for name, row in metrics["classes"].items()]
            writers[_CLASSES_FILE](encode_csv(rows))
    return evaluation


def _check_comparison(model: object, against: str, precision: str) -> None:
    if isinstance(model, Detector):
        raise ValueError("against builds two detectors, so model must not be a Detector")
    if against not in PRECISIONS:
        raise ValueError(f"against must be one of {', '.join(PRECISIONS)}, got {against!r}")
    if against == precision:
        raise ValueError(f"--against {against} needs another --precision to compare with")


def _resolve_output_files(json: PathLike | None, report: PathLike | None) -> dict[str, Path]:
    files = {name: Path(report, name) for name in _FILE_PREFIXES} if report else {}
    for name, file in files.items():
        if not is_absent_or_starts_with(file, _FILE_PREFIXES[name]):
            raise ValueError(f"{file} is not from a report, so it is not overwritten")
        if json and file.resolve() == Path(json).resolve():
            raise ValueError(f"{file} would be both the JSON and a part of the report")
    return files | ({"json": _C.resolve_output_path(json)} if json else {})


def _find_sources(
    data: PathLike | None,
    split: str | None,
    images: PathLike | None,
    annotations: PathLike | None,
    val_fraction: float | None,
    prefer_keypoints: bool,
) -> list[Source]:
    if val_fraction is not None and not 0 < val_fraction < 1:
        raise ValueError(f"val_fraction must be between 0 and 1, got {val_fraction}")
    if data is None and images and annotations and not split:
        return [Source(Path(annotations), Path(images))]
    if data is None or images or annotations:
        raise ValueError("give either --data, optionally --split, or --images and --annotations")
    splits = find_splits(Path(data), prefer_keypoints)
    split_names = [split or "train"]
    if split is None and val_fraction is None:
        split_names = ["val", "test", "train"]
    chosen_split = next((name for name in split_names if name in splits), "")
    if chosen_split != split_names[0]:
        for name in split_names[:2]:
            if path := find_missing_split(Path(data), name, splits):
                raise ValueError(
                    f"{path} should be the {name} split, but has no labeled images: correct it, "
                    f"or evaluate another with --split {' or '.join(splits)}"
                )
        if not chosen_split:
            raise ValueError(f"{data} has no {split_names[0]} split, only {', '.join(splits)}")
        note = f"{data} has no validation split, so its {chosen_split} images are scored."
        if chosen_split == "train":
            note += " --val-fraction 0.2 scores only those that nopad train holds out by default."
        print(note, file=sys.stderr)
    return splits[chosen_split]
