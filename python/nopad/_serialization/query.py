"""Serializes a Hugging Face DETR-style model: a graph for `Detector`, and a config for `load`."""

import json
import warnings
from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nopad import _C
from nopad._graph import Json
from nopad._models.backbone_info import make_random_like
from nopad._models.query.architectures import ARCHITECTURES
from nopad._models.query.library import import_transformers
from nopad._models.query.model import QueryModel
from nopad._models.query.processor_config import ProcessorSettings
from nopad._serialization.subgraphs import ModelDescription, verify_trace, warn_unsaved_hooks
from nopad._tracing.adapters import is_adapted
from nopad._tracing.state import preserve_state

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TEST_IMAGE_SIZES = ((417, 353), (322, 483))
# These attributes do not affect what a module computes.
_IGNORED_KEYS = ("training", "gradient_checkpointing", "name_or_path", "is_hf_initialized")


class IncompatibleModelError(ValueError):
    """The file is valid, but the installed transformers cannot build its model."""


def describe_query_model(model: QueryModel) -> ModelDescription:
    subgraph, source = model.trace_network(), model.source
    if subgraph.trace.error_message:
        raise ValueError(f"nopad cannot run {subgraph.trace.error_message}")
    logit_count = subgraph.trace.output["logits"].shape[1]
    description = ModelDescription(logit_count - ARCHITECTURES[model.architecture_name].has_softmax)
    state = source.state_dict(keep_vars=True)
    first_keys = {id(tensor): key for key, tensor in reversed(state.items())}
    settings = {  # "ties" maps tied weights to their first key. "changed" names a modified module.
        "version": import_transformers().__version__,
        "config": json.loads(source.config.to_json_string(use_diff=False)),
        "ties": {key: first_keys[id(x)] for key, x in state.items() if first_keys[id(x)] != key},
        "changed": "a hooked layer"
        if subgraph.trace.has_effective_hooks
        else _find_modified_module(model),
    }
    if settings["changed"]:
        multiple = model.transform.size_multiple
        sizes = [_C.compute_resized_size(x, min(x), max(x), multiple) for x in _TEST_IMAGE_SIZES]
        images = make_random_like(subgraph.example, model.get_first_parameter().device, sizes)
        with preserve_state(source):
            source.training = False
            verify_trace("the model", subgraph, images, ignore_order=True)
        warnings.warn(
            f"Detector runs this file, but nopad.load will reject it: {settings['changed']} "
            "differs from what transformers builds from the config",
            stacklevel=4,
        )
    warn_unsaved_hooks(model, subgraph)
    description.modules = [{"name": "", "type": model.architecture_name, "settings": settings}]
    description.graphs = {"network": {"inference": subgraph.trace.graph.to_json()}}
    description.tensors = subgraph.trace.get_tensors() | state
    return description


def _find_modified_module(model: QueryModel) -> str | None:
    """Return the name of the first module that differs from the one that the config builds."""
    with torch.device("meta"):
        rebuilt = _build_hf_model(model.architecture_name, deepcopy(model.source.config))
    actual, expected = dict(_summarize_modules(model.source)), dict(_summarize_modules(rebuilt))
    return next((key for key in (*actual, *expected) if actual.get(key) != expected.get(key)), None)


def _summarize_modules(source: nn.Module) -> Iterator[tuple[str, object]]:
    for name, module in source.named_modules(remove_duplicate=False):
        public = {k: v for k, v in vars(module).items() if k[0] != "_" and k not in _IGNORED_KEYS}
        attributes = {k: v for k, v in public.items() if isinstance(v, int | float | str | tuple)}
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        shapes = {key: parameter.shape for key, parameter in parameters}
        is_patched = "forward" in vars(module) and not is_adapted(module)
        if name:
            yield name, (type(module), attributes, shapes, is_patched)


def _build_hf_model(class_name: str, config: "PreTrainedConfig") -> "PreTrainedModel":
    with torch.random.fork_rng([]):
        return getattr(import_transformers(), class_name)(config)


def _rebuild_hf_model(class_name: str, config: Json, state: dict[str, Tensor]) -> "PreTrainedModel":
    transformers_module = import_transformers()
    config_class = getattr(transformers_module, class_name).config_class
    source = _build_hf_model(class_name, config_class.from_dict(config))
    expected, installed = source.state_dict(), f"transformers {transformers_module.__version__}"
    for key, tensor in expected.items():
        if key not in state or state[key].shape != tensor.shape:
            raise ValueError(f"{installed} expects a tensor {key} of shape {list(tensor.shape)}")
    modules = dict(source.named_modules(remove_duplicate=False))
    for key in state.keys() - expected.keys():
        owner, _, name = key.rpartition(".")
        if not name.startswith("_literal_") and not hasattr(modules.get(owner), name):
            raise ValueError(f"{installed} has no module for the file's tensor {key}")
    return source


def build_query_model(
    config: Json, modules: list[Json], _graphs: Json, state: dict[str, Tensor]
) -> QueryModel:
    (entry,) = modules
    settings = entry["settings"]
    if entry["type"] not in ARCHITECTURES:
        raise ValueError(f"{entry['type']} needs a newer nopad")
    if settings["changed"]:
        raise IncompatibleModelError(
            f"{settings['changed']} differs from what transformers builds, so only Detector runs "
            "this file. The file's tensors are the state_dict of the modified model"
        )
    try:
        source = _rebuild_hf_model(entry["type"], settings["config"], state)
    except Exception as error:  # On an unsupported config, transformers raises many error types.
        message = f"the file was written with transformers {settings['version']}: {error}"
        raise IncompatibleModelError(message) from error
    tensors = source.state_dict(keep_vars=True)
    for key, initial_tensor in tensors.items():
        tensors[key] = state[key]
        if isinstance(initial_tensor, nn.Parameter):
            tensors[key] = nn.Parameter(state[key], state[key].is_floating_point())
    for key in tensors:
        owner, _, name = key.rpartition(".")
        setattr(source.get_submodule(owner), name, tensors[settings["ties"].get(key, key)])
    model = QueryModel(source, ProcessorSettings.from_config(config["transform"]))
    model.score_threshold = config["head"]["score_threshold"]
    model.detections_per_img = config["head"]["detections_per_image"]
    return model.train()
