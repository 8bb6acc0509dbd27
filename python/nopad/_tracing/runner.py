"""Runs a model's submodules as traced graphs under autograd, with eager mode as the fallback."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nopad import _C
from nopad._batches.dispatch import is_func_transform_active
from nopad._graph import Json
from nopad._tracing.adapters import install_adapters
from nopad._tracing.state import compute_fingerprint, has_hooks
from nopad._tracing.structure import unflatten
from nopad._tracing.trace import (
    ModuleArgument,
    TraceResult,
    make_meta_examples,
    to_input_list,
    trace_module,
)

_MAX_CACHED_TRACES = 2  # Per submodule: one for training and one for validation.


@dataclass
class TrainableGraph:
    program: _C.Program
    weights: list[Tensor]
    structure: Json | None

    def __call__(self, argument: ModuleArgument) -> Any:
        return unflatten(iter(self.program(to_input_list(argument), self.weights)), self.structure)


class GraphRunner:
    """Caches traces, and traces a submodule again when its attributes or input shapes change."""

    def __init__(self) -> None:
        self._cache: dict[str, list[tuple[object, TraceResult]]] = {}

    def __reduce__(self) -> tuple[Callable[[], "GraphRunner"], tuple[()]]:
        return GraphRunner, ()  # A copy gets an empty cache: traces refer to the original modules.

    def __call__(self, name: str, module: nn.Module, argument: ModuleArgument) -> Any:
        if graph := self.get_graph(name, module, argument):
            return graph(argument)
        # Custom heads may call `view`, which requires the contiguous input that torchvision passes.
        return module(argument.contiguous() if isinstance(argument, Tensor) else argument)

    def get_graph(
        self, name: str, module: nn.Module, argument: ModuleArgument
    ) -> TrainableGraph | None:
        """Return the graph of `module`, or None if the module must run eagerly."""
        install_adapters(module)
        inputs = to_input_list(argument)
        if (
            any(isinstance(x, nn.SyncBatchNorm) and x.training for x in module.modules())
            or has_hooks(module)
            or is_func_transform_active()
            or not all(hasattr(input, "shape") and len(input) > 0 for input in inputs)
        ):
            return None
        shapes = [x.shape[1:] if isinstance(x, Tensor) else x.shape[1] for x in inputs]
        key, entries = (compute_fingerprint(module), shapes), self._cache.get(name, [])
        for cached_key, trace in entries:
            if cached_key == key or trace.mutates_attributes:
                break
        else:
            dtype = next((weight.dtype for weight in module.parameters()), inputs[0].dtype)
            trace = trace_module(name, module, make_meta_examples(argument, 2, dtype))
            self._cache[name] = [(key, trace), *entries][:_MAX_CACHED_TRACES]
        if trace.program is None or trace.needs_eager:
            return None
        return make_trainable_graph(trace, inputs[0].device)


def make_trainable_graph(trace: TraceResult, device: torch.device) -> TrainableGraph:
    assert trace.program
    tensors = trace.get_tensors()
    weights = [tensors[key] for key in trace.program.weight_keys()]
    # Literals, the constant tensors that `forward` creates, were computed on the CPU.
    weights = [weight if weight.device == device else weight.to(device) for weight in weights]
    return TrainableGraph(trace.program, weights, trace.graph.structure)
