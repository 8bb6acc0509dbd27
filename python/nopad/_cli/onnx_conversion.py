"""`nopad convert` of an ONNX file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch

from nopad import _C
from nopad._engine import make_native_options
from nopad._serialization.assumptions import COCO_NAMES_WARNING, read_assumptions
from nopad._serialization.onnx_import import import_onnx
from nopad._utils.input_arguments import INPUT_OPTIONS

ONNX_OPTIONS = (*INPUT_OPTIONS, "class_agnostic_nms")

# Maps each input setting that the importer may have guessed to the options that override it.
_OPTIONS_BY_SETTING = {"input_range": ("mean", "std"), "channel_order": ("channel_order",)}


def convert_onnx(
    path: Path, class_names: Sequence[str] | None, options: dict[str, Any]
) -> tuple[bytes, str]:
    """Return (model file bytes, summary to print). Store the `options` that are not None."""
    options = {name: value for name, value in options.items() if value is not None}
    model_file = import_onnx(path, "detector" if options else "either", class_names)
    is_detector = model_file.metadata["family"] != "network"
    try:
        settings = {"device": "cpu", "precision": "exact", **options}
        (_C.Detector if is_detector else _C.Network)(model_file, make_native_options(settings))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if is_detector:
        model_file = _store_options(model_file, options)
        summary = "".join(f"\n{line}" for line in _describe_detector(model_file))
    else:
        summary = " The model has no supported detection head: open it with Network, not Detector."
    return safetensors.torch.save(model_file.tensors, model_file.metadata), summary


def _store_options(model_file: _C.ModelFile, options: dict[str, Any]) -> _C.ModelFile:
    config = json.loads(model_file.metadata["config"])
    transform = config["transform"]
    for name in options.keys() & {"mean", "std"}:
        transform[name] = options[name] * (len(transform[name]) // len(options[name]))
    transform["channel_order"] = options.get("channel_order", transform["channel_order"])
    config["head"]["is_agnostic"] |= options.get("class_agnostic_nms", False)
    overridden = {
        name for name, overrides in _OPTIONS_BY_SETTING.items() if options.keys() & overrides
    }
    assumptions = [name for name in read_assumptions(model_file) if name not in overridden]
    changes = {"config": json.dumps(config), "assumptions": json.dumps(assumptions)}
    return _C.ModelFile(model_file.metadata | changes, model_file.tensors)


def _describe_detector(model_file: _C.ModelFile) -> list[str]:
    config, assumptions = json.loads(model_file.metadata["config"]), read_assumptions(model_file)
    transform, head = config["transform"], config["head"]
    input_range = _describe_range(transform["mean"], transform["std"])
    line_by_setting = {"input_range": f"Input values: {input_range}"}
    if len(transform["mean"]) in (3, 4):
        line_by_setting["channel_order"] = f"Channel order: {transform['channel_order']}"
    lines = []
    for name, line in line_by_setting.items():
        flags = " and ".join(
            f"--{option.replace('_', '-')}" for option in _OPTIONS_BY_SETTING[name]
        )
        lines.append(f"{line} (assumed; override with {flags})" if name in assumptions else line)
    nms = f"NMS threshold {head['nms_threshold']}" if head["has_nms"] else "no NMS"
    lines.append(
        f"Detections: score threshold {head['score_threshold']}, {nms}, "
        f"at most {head['detections_per_image']} per image"
    )
    if "class_names" in assumptions:
        lines.append(f"Class names: {COCO_NAMES_WARNING}")
    return lines


def _describe_range(mean: list[float], std: list[float]) -> str:
    if not any(mean) and len(set(std)) == 1:
        return f"0 to {1 / std[0]:g}"
    return f"(value - {mean}) / {std}, for values from 0 to 1"
