"""Traces one submodule of a model, and checks that its graph is valid for any batch."""

import json
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import GraphModule

from nopad import _C
from nopad._batches.dispatch import active_tracer
from nopad._batches.image_batch import ImageBatch
from nopad._graph import find_ancestors
from nopad._tracing import rules  # noqa: F401  (The import registers the rules.)
from nopad._tracing.adapters import install_adapters
from nopad._tracing.state import (
    HOOK_DICTS,
    compute_fingerprint,
    is_feature_hook,
    is_from_torch,
    preserve_state,
)
from nopad._tracing.structure import GraphValue, flatten
from nopad._tracing.tracer import ModuleScope, Tracer, TraceState, format_module_error

ModuleArgument = GraphValue | Sequence[GraphValue]

_INLINED_SWIN_ERROR = (
    "create_feature_extractor has inlined the Swin layers that nopad has adapters for. Use "
    'IntermediateLayerGetter(swin.features, {"3": "0"}) from torchvision.models._utils instead'
)


@dataclass
class TraceResult(TraceState):
    output: Any = None  # The module's meta output, or None if the module raised an exception.
    program: _C.Program | None = None
    mutates_attributes: bool = False  # `forward` changes an attribute, such as a step counter.
    has_effective_hooks: bool = False  # A hook added nodes that the outputs depend on.
    modules_with_unused_hooks: list[str] = field(default_factory=list)


def make_meta_examples(argument: Any, count: int, dtype: torch.dtype | None = None) -> Any:
    """Return a meta batch of `count` images or boxes, each shaped like the first in `argument`."""
    if isinstance(argument, Sequence):
        return [make_meta_examples(item, count, dtype) for item in argument]
    dtype = dtype or argument.dtype
    if isinstance(argument, ImageBatch):
        shape = (count * argument.offsets[1], argument.shape[1])
        values = torch.empty(shape, dtype=dtype, device="meta")
        return ImageBatch(values, [argument.sizes[0]] * count)
    return torch.empty(count, *argument.shape[1:], dtype=dtype, device="meta")


def to_input_list(argument: ModuleArgument) -> list[GraphValue]:
    return list(argument) if isinstance(argument, Sequence) else [argument]


def trace_module(
    name: str, module: nn.Module, example: ModuleArgument, training: bool | None = None
) -> TraceResult:
    """Trace `module(example)`. `example` is a meta batch of two images or boxes.

    If `training` is None, each submodule keeps its mode. Module state and RNG state are preserved.
    """
    install_adapters(module)
    trace = _trace_once(name, module, example, training)
    if trace.error_message:
        return trace
    is_builtin = all(
        is_from_torch(type(submodule)) and "forward" not in vars(submodule)
        for submodule in module.modules()
    )
    if trace.has_effective_hooks or not is_builtin:
        # Custom code may depend on the batch size, so compare with a trace of batch size 3.
        retrace = _trace_once(name, module, make_meta_examples(example, 3), training)
        literals_equal = map(torch.equal, trace.literals.values(), retrace.literals.values())
        if retrace.graph != trace.graph or not all(literals_equal):
            reason = "the computation depends on the batch size"
            trace.error_message = retrace.error_message or format_module_error(name, module, reason)
            return trace
    try:
        graph_json = json.dumps(trace.graph.to_json())
        trace.program = _C.Program(graph_json, to_input_list(example), trace.get_tensors())
    except (ValueError, TypeError) as error:
        trace.error_message = str(error).removeprefix("nopad cannot run ")
    return trace


def describe_error(name: str, module: nn.Module, error: Exception) -> str:
    """Format `error` with the name and the type of the submodule that raised it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    name, module = ModuleScope(name, module).find_innermost(reversed(frames))
    is_in_swin = any("swin" in frame.f_code.co_filename for frame, _ in frames)
    reason = _INLINED_SWIN_ERROR if is_in_swin and isinstance(module, GraphModule) else error
    return format_module_error(name, module, reason)


def _trace_once(
    name: str, module: nn.Module, example: ModuleArgument, training: bool | None
) -> TraceResult:
    trace = TraceResult()
    with (
        preserve_state(module) as has_changed_weights,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        if training is not None:
            module.train(training)
        tracer = Tracer(name, module, trace, is_training=training is not False)
        if training is not None and has_changed_weights():
            tracer.record_error("train() changes the weights: call eval() on the model first")
        hook_nodes = _wrap_hooks(name, module, trace)
        fingerprint = compute_fingerprint(module)
        for index, value in enumerate(to_input_list(example)):
            tracer.bind_read_only(value, tracer.add("input", index=index))
        try:
            with _reject_rng_use(tracer), tracer:
                token = active_tracer.set(tracer)
                try:
                    trace.output = module(example)
                finally:
                    active_tracer.reset(token)
            leaves, trace.graph.structure = flatten(trace.output)
            for _, value in leaves:
                tracer.check_not_mutated(value)
            if not trace.error_message:
                trace.graph.outputs = [(key, tracer.get_node(value)) for key, value in leaves]
        except Exception as error:  # For example, a branch on the value of a meta tensor.
            error_message = trace.error_message or describe_error(name, module, error)
            return TraceResult(error_message=error_message, output=trace.output)
        trace.mutates_attributes = compute_fingerprint(module) != fingerprint
        trace.needs_eager |= trace.mutates_attributes
    used_nodes = set(find_ancestors(trace.graph.nodes, trace.graph.output_indices))
    for module_name, nodes in hook_nodes:
        if used_nodes.intersection(nodes):
            trace.has_effective_hooks = True
        else:
            trace.modules_with_unused_hooks.append(module_name)
    return trace


@contextmanager
def _reject_rng_use(tracer: Tracer) -> Iterator[None]:
    """If an RNG advances, restore it and record an error: a graph would freeze the value."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        if (
            random.getstate() != python_state
            or not all(map(np.array_equal, np.random.get_state(), numpy_state))
            or not torch.equal(torch.get_rng_state(), torch_state)
        ):
            tracer.record_error(
                "the module draws random numbers other than by dropout, bernoulli_ or torch.rand"
            )
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)


def _wrap_hooks(prefix: str, root: nn.Module, trace: TraceState) -> list[tuple[str, list[int]]]:
    """Wrap each user hook. Return (module name, nodes that the hook adds), filled in by tracing.

    The caller's `preserve_state` restores the original hooks.
    """
    hook_nodes: list[tuple[str, list[int]]] = []

    def wrap_hook(module_name: str, hook: Callable[..., object]) -> Callable[..., object]:
        nodes: list[int] = []
        hook_nodes.append((module_name, nodes))

        def wrapper(*args: object) -> object:
            first_node, error_message = len(trace.graph.nodes), trace.error_message
            try:
                output = hook(*args)
            except Exception:  # The hook needs real data. `save` checks its effect on outputs.
                output = None
            if output is None:
                trace.error_message = error_message
            nodes.extend(range(first_node, len(trace.graph.nodes)))
            return output

        return wrapper

    for name, module in root.named_modules(prefix=prefix):
        for dict_name in HOOK_DICTS:
            hooks = {
                key: hook if is_feature_hook(hook) else wrap_hook(name, hook)
                for key, hook in vars(module)[dict_name].items()
            }
            if hooks:  # Backward hooks are removed, because torch would wrap the traced values.
                vars(module)[dict_name] = hooks if "forward" in dict_name else {}
    return hook_nodes
