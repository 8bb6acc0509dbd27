"""Converts an ONNX file to an in-memory model file."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from nopad import _C
from nopad._graph import Graph, Json
from nopad._onnx.detectors import UnknownHeadError, import_detector
from nopad._onnx.loader import OnnxFile, read_onnx
from nopad._onnx.metadata import read_metadata
from nopad._onnx.networks import import_network
from nopad._serialization.assumptions import ATTRIBUTION_KEYS, get_coco_names

# The skeleton of COCO's 17 person keypoints, as pairs of zero-based indices.
_COCO_SKELETON = (
    "0-1 0-2 1-2 1-3 2-4 3-5 4-6 5-6 5-7 7-9 6-8 8-10 5-11 6-12 11-12 11-13 13-15 12-14 14-16"
)


def import_file(path: Path, target: str, class_names: Sequence[str] | None) -> _C.ModelFile:
    """`target` is "detector", "network", or "either", which falls back to a network."""
    try:
        return _convert(read_onnx(path), target, class_names)
    except OSError:
        raise
    except Exception as error:  # On a corrupt file, onnx and NumPy raise many error types.
        reason = error if isinstance(error, ValueError) else f"the file is corrupt: {error!r}"
        raise ValueError(f"{path}: {reason}") from error


def _convert(file: OnnxFile, target: str, class_names: Sequence[str] | None) -> _C.ModelFile:
    if target == "network":
        return _make_model_file(file, "network", *import_network(file))
    try:
        return _convert_detector(file, class_names)
    except UnknownHeadError as error:
        if target == "detector" or class_names or {"names", "stride"} <= file.metadata.keys():
            raise ValueError(f"{error}. For the raw outputs, try nopad.Network") from error
        try:
            return _convert(file, "network", class_names=None)
        except ValueError as network_error:
            message = f"{error}. Importing the file as a Network also failed: {network_error}"
            raise ValueError(message) from network_error


def _convert_detector(file: OnnxFile, class_names: Sequence[str] | None) -> _C.ModelFile:
    metadata = read_metadata(file.metadata, class_names)
    detector = import_detector(file, metadata)
    config, class_count, names = detector.config, detector.class_count, metadata.names
    has_placeholders = all(name in (str(i), f"class{i}") for i, name in enumerate(names))
    if has_placeholders and not class_names:
        if class_count == len(get_coco_names()):
            names = list(get_coco_names())
            detector.assumptions.append("class_names")
        elif len(names) != class_count:
            names = [str(label) for label in range(class_count)]
    if len(names) != class_count:
        message = f"the model has {class_count} classes and no background, but {len(names)} names"
        hint = "pass the correct names with --class-names, or class_names in Python"
        origin = "were passed" if class_names else f"are in the metadata: {hint}"
        raise ValueError(f"{message} {origin}")
    if detector.size_dependence:
        height, width = config["transform"]["canvas_size"]
        message = f"every image is padded to the exported size of {height} x {width}"
        warnings.warn(f"{message}, since {detector.size_dependence}", stacklevel=2)
    edges = _COCO_SKELETON.split() if config["head"]["keypoint_count"] == 17 else []
    entries = {
        "assumptions": detector.assumptions,
        "categories": [{"name": name, "id": label} for label, name in enumerate(names)],
        "skeleton": [list(map(int, edge.split("-"))) for edge in edges],
    }
    return _make_model_file(file, "yolo", config, detector.graph, detector.weights, **entries)


def _make_model_file(
    file: OnnxFile,
    family: str,
    config: Json,
    graph: Graph,
    weights: dict[str, Tensor],
    **entries: object,
) -> _C.ModelFile:
    entries = {"config": config, "graphs": {"network": {"inference": graph.to_json()}}, **entries}
    metadata = {"format": "nopad", "format_version": str(_C.FORMAT_VERSION), "family": family}
    metadata |= {key: json.dumps(value) for key, value in entries.items()}
    metadata |= {key: file.metadata[key] for key in ATTRIBUTION_KEYS if key in file.metadata}
    return _C.ModelFile(metadata, weights)
