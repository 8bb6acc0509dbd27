"""Serializes the traced submodules of a wrapped torchvision model as graphs and tensors."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nopad._graph import Json
from nopad._models.backbone_info import Subgraph, dry_run, make_random_like, to_feature_dict
from nopad._models.override_checks import make_module_error
from nopad._models.torchvision_types import TorchvisionModel
from nopad._models.wrapped import WrappedModel
from nopad._serialization.layers import TRACED, describe_layers
from nopad._tracing.runner import make_trainable_graph
from nopad._tracing.state import HOOK_DICTS, has_global_hooks, has_hooks, preserve_state
from nopad._tracing.structure import flatten, unflatten
from nopad._tracing.trace import ModuleArgument, TraceResult, trace_module

_TEST_IMAGE_SIZES = ((257, 193), (162, 291))
_TRAIN_MODE_LAYERS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.Dropout)  # They depend on train().


@dataclass
class ModelDescription:
    class_count: int
    graphs: Json = field(default_factory=dict)
    modules: list[Json] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)


def describe_wrapped_model(model: WrappedModel) -> ModelDescription:
    """Describe `model`. Raise if a submodule cannot be traced, and warn about unsaved hooks."""
    model.check_overrides()
    subgraphs = model.trace_subgraphs()
    for message in filter(None, (subgraph.trace.error_message for subgraph in subgraphs.values())):
        raise ValueError(f"nopad cannot run {message}")
    description = ModelDescription(model.count_classes(subgraphs))
    with preserve_state(model) as has_changed_weights:
        with suppress(ValueError):  # _add_subgraph warns if a loaded submodule cannot train.
            model.train()
        train_changes_weights = has_changed_weights()
        for name, subgraph in subgraphs.items():
            _add_subgraph(description, name, subgraph, train_changes_weights)
    is_traced = any(entry["type"] == TRACED for entry in description.modules)
    if is_traced or has_hooks(model):
        _verify_traces(model, subgraphs)
    for name in model.get_stage_types():
        if name.endswith("anchor_generator"):
            description.modules += describe_layers(name, model.get_submodule(name)) or []
    warn_unsaved_hooks(model, *subgraphs.values())
    if "forward" in vars(model) or type(model).forward is not WrappedModel.forward:
        warnings.warn("the model's custom forward is not saved", stacklevel=4)
    return description


def warn_unsaved_hooks(model: nn.Module, *subgraphs: Subgraph) -> None:
    names = [name for subgraph in subgraphs for name in subgraph.trace.modules_with_unused_hooks]
    if any(vars(model)[attribute] for attribute in HOOK_DICTS):
        names.append("the model itself")
    if names:
        warnings.warn(f"the hooks on {', '.join(names[:3])} are not saved", stacklevel=5)


def _add_subgraph(
    description: ModelDescription, name: str, subgraph: Subgraph, train_changes_weights: bool
) -> None:
    """Add `subgraph` to `description`. The caller must have called the model's `train()`."""
    module, traces = subgraph.module, {"inference": subgraph.trace}
    is_frozen = any(not m.training for m in module.modules() if isinstance(m, _TRAIN_MODE_LAYERS))
    is_modified = subgraph.trace.has_effective_hooks or has_global_hooks() or is_frozen
    layers = None if is_modified else describe_layers(name, module)
    description.modules += layers or [{"name": name, "type": TRACED, "settings": {}}]
    if not layers:
        training_trace = trace_module(name, module, subgraph.example)
        if reason := _explain_untrainable(training_trace, train_changes_weights):
            warnings.warn(f"after loading, {name} will not be trainable: {reason}", stacklevel=5)
        else:
            traces["training"] = training_trace
    state = module.state_dict(prefix=name + ".", keep_vars=True)
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    parameter_keys = {key for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    roles = {key: "parameter" if key in parameter_keys else "buffer" for key in tensors}
    for trace in traces.values():
        graph_tensors = {key: x for key, x in trace.get_tensors().items() if key not in roles}
        tensors |= graph_tensors
        roles |= dict.fromkeys(graph_tensors, "other")
    description.graphs[name] = {mode: trace.graph.to_json() for mode, trace in traces.items()}
    stored_roles = [(key, role) for key, role in roles.items() if not layers or role == "other"]
    description.graphs[name]["tensors"] = stored_roles
    description.tensors |= tensors


def _explain_untrainable(trace: TraceResult, train_changes_weights: bool) -> str | None:
    if train_changes_weights:
        return "train() changes the weights"
    if trace.mutates_attributes:
        return "the forward pass modifies module attributes"
    return "the module has a custom backward" if trace.has_custom_backward else trace.error_message


def _verify_traces(model: TorchvisionModel, subgraphs: dict[str, Subgraph]) -> None:
    """Check the graphs on random inputs of other sizes, to detect data-dependent control flow."""
    device, multiple = model.get_first_parameter().device, model.size_divisible
    fixed_size = model.transform.fixed_size
    sizes = [fixed_size[::-1]] * 2 if fixed_size else _TEST_IMAGE_SIZES
    sizes = [[length + -length % multiple for length in size] for size in sizes]
    images = make_random_like(subgraphs["backbone"].example, device, sizes)
    features = list(
        to_feature_dict(verify_trace("backbone", subgraphs["backbone"], images)).values()
    )
    for name, subgraph in list(subgraphs.items())[1:]:
        takes_rois = name.startswith("roi_heads")
        argument = make_random_like(subgraph.example, device) if takes_rois else features
        verify_trace(name, subgraph, argument)


def verify_trace(
    name: str, subgraph: Subgraph, argument: ModuleArgument, *, ignore_order: bool = False
) -> Any:
    """Check the graph's output against the eager module's, and return the graph's output.

    `ignore_order` sorts the queries first, because top-k may order tied scores differently.
    """
    module, (_, first_input) = subgraph.module, flatten(argument)[0][0]
    with torch.no_grad():
        try:
            graph = make_trainable_graph(subgraph.trace, _list_tensors(argument)[0].device)
            output = graph(argument)
        except (ValueError, RuntimeError) as error:
            raise make_module_error(
                name, module, f"the trace fails on other images: {error}"
            ) from error
        try:
            samples = (_select_sample(argument, index) for index in range(len(first_input)))
            eager_outputs = [dry_run(name, module, sample) for sample in samples]
            pairs = [(_select_sample(output, index), x) for index, x in enumerate(eager_outputs)]
        except ValueError:  # The module may accept only one size in torch, as timm's Swin does.
            pairs = [(output, dry_run(name, module, argument))]
    for pair in pairs:
        actual, expected = map(_list_tensors, pair)
        if ignore_order:
            actual, expected = (list(map(_sort_queries, values)) for values in (actual, expected))
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
            raise make_module_error(name, module, "the module's output differs from its trace's")
    return output


def _select_sample(batches: object, index: int) -> Any:
    """Return image or box `index` of each value, as a contiguous tensor with a batch size of 1."""
    values, structure = flatten(batches)
    copies = (x[index][None].clone(memory_format=torch.contiguous_format) for _, x in values)
    return unflatten(copies, structure)


def _sort_queries(queries: Tensor) -> Tensor:
    return queries.sort(0 if queries.dim() == 2 else 2).values


def _list_tensors(output: object) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else x.values for _, x in flatten(output)[0]]


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare tensors. NaN counts as close, so that a later check can name the bad weight."""
    tolerance = max(2e-3, 30 * torch.finfo(expected.dtype).eps)
    max_error = tolerance * expected.abs().max()
    return actual.shape == expected.shape and not (actual - expected).abs().max() > max_error
