"""Writes and reads model files. docs/model-format.md describes them."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from nopad import _C
from nopad._models.model import Model, require_model
from nopad._serialization.assumptions import ATTRIBUTION_KEYS
from nopad._serialization.atomic_write import write_atomic
from nopad._serialization.families import SERIALIZERS
from nopad._serialization.onnx_import import import_onnx, is_onnx
from nopad._utils.paths import PathLike


def save(
    model: nn.Module,
    path: PathLike,
    class_names: Sequence[str] | None = None,
    category_ids: Sequence[int | str] | None = None,
) -> None:
    """Atomically write a model file, which `Detector` and `load` can open.

    `class_names` and `category_ids` are indexed by label, so in torchvision's models each starts
    with the background. They default to the loaded file's values, or else to 0, 1, 2, ...
    """
    check_model_path(path)
    file = to_model_file(model, class_names, category_ids)
    write_atomic(Path(path), serialize_model_file(file))
    if losses := require_model(model).list_replaced_losses():
        message = f"a model file contains no code: after loading, replace {', '.join(losses)} again"
        warnings.warn(message, stacklevel=2)
    if unused_keys := model.state_dict().keys() - file.tensors.keys():
        warnings.warn(f"{min(unused_keys)} is not saved: no graph reads that tensor", stacklevel=2)


def check_model_path(path: PathLike) -> None:
    if is_onnx(path):
        name = Path(path).with_suffix(".safetensors").name
        raise ValueError(f"{path}: nopad does not export ONNX; use the name {name}")


def serialize_model_file(file: _C.ModelFile) -> bytes:
    check_runnable(file)
    return safetensors.torch.save(file.tensors, file.metadata)


def check_runnable(file: _C.ModelFile, device: str = "cpu") -> _C.Detector:
    """Raise an error unless `Detector` can run `file`. On the meta device, no weight is read."""
    return _C.Detector(file, _C.DetectorOptions(torch.device(device)))


def to_model_file(
    model: nn.Module,
    class_names: Sequence[str] | None = None,
    category_ids: Sequence[int | str] | None = None,
) -> _C.ModelFile:
    model = require_model(model)
    description = SERIALIZERS[model.family].describe(model)
    labels = range(description.class_count)
    names = _resolve_label_values("class_names", class_names, model.class_names, labels)
    ids = _resolve_label_values("category_ids", category_ids, model.category_ids, labels)
    categories = [
        {"name": str(x), "id": normalize_category_id(id)} for x, id in zip(names, ids, strict=True)
    ]
    parameters = {key: x for key, x in description.tensors.items() if isinstance(x, nn.Parameter)}
    entries = {
        "graphs": description.graphs,
        "modules": description.modules,
        "categories": categories,
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "skeleton": model.skeleton,
    }
    metadata = {
        "format": "nopad",
        "format_version": str(_C.FORMAT_VERSION),
        "family": model.family,
        "config": model.serialize_config(),
        **model.attribution,
        **{key: json.dumps(value, default=lambda x: x.tolist()) for key, value in entries.items()},
    }
    # The tensors are copied because safetensors rejects tensors that share memory.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in description.tensors.items()
    }
    return _C.ModelFile(metadata, tensors)


def normalize_category_id(id: object) -> int | str:
    id = id.item() if hasattr(id, "item") else id
    if isinstance(id, str):
        return id
    if not isinstance(id, int | float) or id % 1 or not -(2**63) <= id < 2**63:
        raise ValueError(f"a category id must be a 64-bit integer or a string, got {id}")
    return int(id)


def _resolve_label_values(
    argument: str, values: Sequence[object] | None, stored: Sequence[object] | None, labels: range
) -> Sequence[object]:
    if values is None:
        # The loaded values are stale if the predictor was replaced and the class count changed.
        return stored if stored and len(stored) == len(labels) else labels
    if len(values) != len(labels):
        raise ValueError(
            f"{argument} has {len(values)} entries but the model has {len(labels)} classes, "
            "the first of which, in torchvision's models, is the background"
        )
    return values


def load(path: PathLike) -> Any:
    """Load a trainable model: on the CPU, in training mode, and in float32 or float64."""
    file = import_onnx(path, "detector") if is_onnx(path) else _C.ModelFile.read(path)
    # A model with non-finite weights still loads, so that the user can repair it.
    if names := [name for name, tensor in file.tensors.items() if not tensor.isfinite().all()]:
        warnings.warn(f"{path}: {names[0]} contains NaN or infinity", stacklevel=2)
    try:
        return rebuild_model(file)
    except (ValueError, TypeError, LookupError, RuntimeError, AttributeError) as error:
        raise ValueError(f"{path}: {error}") from error


def rebuild_model(file: _C.ModelFile) -> Model:
    detector = check_runnable(file, "meta")
    categories, metadata = detector.categories(), file.metadata
    config, modules = json.loads(metadata["config"]), json.loads(metadata.get("modules", "[]"))
    state = {
        name: tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
        for name, tensor in file.tensors.items()
    }
    graphs = json.loads(metadata.get("graphs", "{}"))
    model = SERIALIZERS[metadata["family"]].build(config, modules, graphs, state)
    for name in json.loads(metadata.get("frozen", "[]")):
        model.get_parameter(name).requires_grad_(False)
    model.class_names = [category.name for category in categories]
    model.category_ids = [category.id for category in categories]
    model.tile, model.white = map(config["transform"].get, ("tile", "white"))
    model.skeleton = detector.skeleton()
    model.attribution = {key: metadata[key] for key in ATTRIBUTION_KEYS if key in metadata}
    return model
