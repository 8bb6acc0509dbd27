"""Records the torch functions that a module calls on meta tensors as the nodes of a graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from inspect import currentframe
from itertools import chain
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nopad._batches.dispatch import Args, Kwargs, TorchFunction
from nopad._batches.lowering import RULES, NodeOutput, Operand, SpatialDim
from nopad._batches.tensor_like import FeatureBatch, RaggedDim
from nopad._graph import Graph, Node

_METADATA_METHODS = {"size", "dim", "ndimension", "numel", "stride", "__len__", "element_size"}
_ALLOWED_ON_VALUES = {"to", "detach", "clone"}  # A batch's own methods call these on `values`.
_UNTRACED_OPERAND = "an operand comes from code that cannot be traced, such as batch.map"
_META_DEVICE = torch.device("meta")


def register_rule(*function_names: str) -> Callable[[TorchFunction], TorchFunction]:
    def register(rule: TorchFunction) -> TorchFunction:
        RULES.update(dict.fromkeys(function_names, rule))
        return rule

    return register


@dataclass
class TraceState:
    """The output of a `Tracer`: the graph, its tensors, and its limitations."""

    graph: Graph = field(default_factory=lambda: Graph(is_traced=True))
    # The tensors of "weight" nodes, by key: module attributes, and literals (constant tensors).
    weights: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    literals: dict[str, Tensor] = field(default_factory=dict)
    error_message: str | None = None  # Names the submodule that cannot be traced, and the reason.
    needs_eager: bool = False  # The graph can be saved, but `GraphRunner` must not run it.
    has_custom_backward: bool = False  # The graph would lose an autograd.Function's backward.

    def get_tensors(self) -> dict[str, Tensor]:
        weights = {key: getattr(module, name) for key, (module, name) in self.weights.items()}
        return weights | self.literals


@dataclass
class _Binding:
    """Associates a meta tensor with the graph node that computes it."""

    tensor: Tensor  # This reference keeps the tensor's id from being reused.
    node: int
    version: int  # The tensor's version counter, which each in-place operation increments.
    is_expanded: bool  # `tensor` is a result of `expand`, and `node` computes that call's input.
    is_ragged: bool  # `tensor` is the `values` of a ragged batch.


class _AutogradContext(NamedTuple):
    """The thread-local state that a graph does not record."""

    is_grad_enabled: bool
    is_forward_grad_enabled: bool  # False inside an autograd.Function.
    autocast_depth: int
    saved_tensors_hooks: object  # Checkpointing installs these.


def _get_autograd_context() -> _AutogradContext:
    torch.autocast_increment_nesting()  # torch has no getter for the depth.
    return _AutogradContext(
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch.autocast_decrement_nesting(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )


def format_module_error(name: str, module: nn.Module, reason: object) -> str:
    return f"{name or 'the model'} ({type(module).__name__}): {reason}"


def unwrap_tensor(value: Operand) -> Tensor:
    return value.values if isinstance(value, FeatureBatch) else value


def _get_storage_id(value: Operand) -> int:
    """Return an id that a tensor shares with its views. Meta tensors have no data pointer."""
    return int(unwrap_tensor(value).untyped_storage()._cdata)


def _find_operands(args: Args, kwargs: Kwargs) -> list[Operand]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Operand)]


class ModuleScope:
    """Finds the submodule of `root` that a call stack is executing."""

    def __init__(self, prefix: str, root: nn.Module) -> None:
        self._prefix, self._root = prefix, root
        self._names = {id(module): name for name, module in root.named_modules(prefix=prefix)}

    def find_innermost(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[str, nn.Module]:
        """Return (name, submodule) of the innermost module call. `frames` is innermost first."""
        for frame, _ in frames:
            if frame.f_code.co_name == "_call_impl" and id(frame.f_locals["self"]) in self._names:
                return self._names[id(frame.f_locals["self"])], frame.f_locals["self"]
        return self._prefix, self._root


class Tracer(TorchFunctionMode):
    """Records calls into `trace`. An unsupported call sets `error_message`, and does not raise."""

    def __init__(self, prefix: str, root: nn.Module, trace: TraceState, is_training: bool) -> None:
        super().__init__()
        self.trace = trace
        self.meta_output: Any = None  # The output of the call that a rule is recording.
        self._prefix, self._is_training = prefix, is_training
        self._scope, self._module_name = ModuleScope(prefix, root), prefix
        self._initial_context = _get_autograd_context()
        self._is_recording_call = False
        self._batched_nodes: set[int] = set()  # Their first axis indexes images or boxes.
        self._read_only_storages: set[int] = set()  # The storage ids of inputs and weights.
        # The next three dicts are keyed by id(tensor).
        self._bindings: dict[int, _Binding] = {}
        self._meta_copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._tensor_owners: dict[int, tuple[str, nn.Module, str]] = {}
        for module_name, module in reversed(list(root.named_modules(prefix=prefix))):
            for attribute_name, value in chain(
                vars(module).items(),
                module.named_buffers(recurse=False, remove_duplicate=False),
                module.named_parameters(recurse=False, remove_duplicate=False),
            ):
                if isinstance(value, Tensor):
                    self._tensor_owners[id(value)] = (module_name, module, attribute_name)

    def add(self, op: str, *inputs: NodeOutput | None, **attributes: object) -> int:
        """Append a node and return its index. An input is a node index, a traced value or None."""
        indices = [self.get_node(x) if isinstance(x, Operand) else x for x in inputs]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        node = self.trace.graph.add_node(Node(op, indices, attributes, self._module_name))
        if op in ("input", "bernoulli", "uniform") or self._batched_nodes.intersection(indices):
            self._batched_nodes.add(node)
        return node

    def reshape(self, input: int, shape: Sequence[int]) -> int:
        shape = [-1, *shape[1:]] if self.is_batched(input) else list(shape)
        return self.add("reshape", input, shape=shape)

    def get_size_reference(self, height: SpatialDim, width: SpatialDim) -> int:
        match height, width:
            case RaggedDim(axis=0, values_id=int(key)), RaggedDim(axis=1, values_id=other_key):
                if key == other_key:
                    return self._get_binding(key).node
        raise NotImplementedError("interpolate: a ragged size must be one batch's shape[2:]")

    def bind(
        self, value: Operand, node: int, *, is_expanded: bool = False, is_ragged: bool = False
    ) -> None:
        """Record that `node` computes `value`."""
        tensor, is_ragged = unwrap_tensor(value), is_ragged or isinstance(value, FeatureBatch)
        self._bindings[id(tensor)] = _Binding(tensor, node, tensor._version, is_expanded, is_ragged)

    def bind_read_only(self, value: Operand, node: int) -> None:
        self._read_only_storages.add(_get_storage_id(value))
        self.bind(value, node)

    def _get_binding(self, tensor_id: int) -> _Binding:
        if tensor_id not in self._bindings:
            raise NotImplementedError(_UNTRACED_OPERAND)
        return self._bindings[tensor_id]

    def is_expanded(self, value: Operand) -> bool:
        return self._get_binding(id(unwrap_tensor(value))).is_expanded

    def get_node(self, value: Operand, *, allow_expanded: bool = False) -> int:
        if self.is_expanded(value) and not allow_expanded:
            raise NotImplementedError("a graph supports expand only on a broadcast operand")
        return self._bindings[id(unwrap_tensor(value))].node

    def is_batched(self, node: int) -> bool:
        return node in self._batched_nodes

    def record_size_comparison(self) -> None:
        # A module that compares ragged sizes may take another branch for other images.
        self.trace.needs_eager |= not self._is_recording_call

    def check_not_mutated(self, value: Operand) -> None:
        binding = self._bindings.get(id(unwrap_tensor(value)))
        if binding and binding.version != binding.tensor._version:
            self.record_error("a value was changed in place through a view of it")

    def record_error(self, reason: str) -> None:
        """Record `reason` for the running submodule, unless an error is already recorded."""
        name, module = self._scope.find_innermost(walk_stack(currentframe()))
        if not self.trace.error_message:
            self.trace.error_message = format_module_error(name, module, reason)

    def __torch_function__(
        self, function: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.record_call(function, args, kwargs or {}, function)

    def record_call(
        self, function: TorchFunction, args: Args, kwargs: Kwargs, run: TorchFunction
    ) -> object:
        """Record a call of `function`, and return the meta output that `run` computes for it."""
        name = getattr(function, "__name__", "")
        if name == "__get__":  # A property, such as `shape` or `T`.
            name = getattr(getattr(function, "__self__", None), "__name__", "")
            reads_metadata = name not in ("T", "mT", "data")
        else:
            reads_metadata = name in _METADATA_METHODS or name.startswith("is_")
        if self._is_recording_call or reads_metadata or name in ("empty", "new_empty"):
            return run(*args, **kwargs)
        self._is_recording_call = True
        try:
            return self._run_and_record(name, args, kwargs, run)
        finally:
            self._is_recording_call = False

    def _run_and_record(self, name: str, args: Args, kwargs: Kwargs, run: TorchFunction) -> object:
        if name == "rand" and kwargs.get("generator") is None:
            kwargs = {**kwargs, "device": _META_DEVICE}  # Record a node without advancing the RNG.
        elif name.startswith("new_") or not any(map(self._is_traced, _find_operands(args, kwargs))):
            return _compute_literal(name, args, kwargs, run)
        self._module_name, _ = self._scope.find_innermost(walk_stack(currentframe()))
        args, kwargs = tree_map_only(Tensor, self._to_meta, (args, kwargs))
        operands = _find_operands(args, kwargs)
        for operand in operands:
            self.check_not_mutated(operand)
        versions = [(tensor, tensor._version) for tensor in map(unwrap_tensor, operands)]
        self.meta_output = output = run(*args, **kwargs)
        if not self.trace.error_message:
            mutated = [tensor for tensor, version in versions if tensor._version != version]
            try:
                self._apply_rule(name, args, kwargs, mutated)
            except NotImplementedError as error:
                self.record_error(str(error))
            except TypeError:  # The arguments do not match the rule's signature.
                self.record_error(f"a graph does not support these arguments of {name}")
        return output

    def _apply_rule(self, name: str, args: Args, kwargs: Kwargs, mutated: list[Tensor]) -> None:
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        if not rule:
            raise NotImplementedError(f"a graph has no operator for {name}")
        operands = _find_operands(args, kwargs)
        # Bindings are keyed by id(batch.values), so id(operand) matches `values` but not a batch.
        bindings = (self._bindings.get(id(operand)) for operand in operands)
        is_on_values = any(binding and binding.is_ragged for binding in bindings)
        if is_on_values and name not in _ALLOWED_ON_VALUES:
            raise NotImplementedError(f"a graph does not support calling {name} on batch.values")
        if name == "add_" and operands[0].dtype == torch.int64 and args[1:] == (1,):
            # A "count" node increments a counter, such as a batch norm's num_batches_tracked.
            self.bind(operands[0], self.add("count", operands[0]))
            return
        if name != "bernoulli_":  # Its operand is an uninitialized tensor, which has no node.
            if not all(id(unwrap_tensor(operand)) in self._bindings for operand in operands):
                raise NotImplementedError(_UNTRACED_OPERAND)
            is_in_place = mutated and mutated[0] is unwrap_tensor(self.meta_output)
            if is_in_place and _get_storage_id(mutated[0]) in self._read_only_storages:
                raise NotImplementedError(f"{name} changes an input or a weight in place")
        nodes = rule(self, *args, **kwargs)
        if nodes is None:
            return
        context = _get_autograd_context()
        self.trace.needs_eager |= context != self._initial_context
        self.trace.has_custom_backward |= not context.is_forward_grad_enabled
        is_no_grad = context.is_forward_grad_enabled and not context.is_grad_enabled
        outputs = self.meta_output
        if isinstance(nodes, int):
            outputs, nodes = [outputs], [nodes]
        for output, node in zip(outputs, nodes, strict=True):
            if is_no_grad and self._is_training:
                node = self.add("detach", node)
            self.bind(output, node, is_ragged=is_on_values)
        for tensor in mutated:  # A batch norm's node updates its running statistics itself.
            if binding := self._bindings.get(id(tensor)):
                binding.version = tensor._version

    def _is_traced(self, value: Operand) -> bool:
        """Return whether `value` is a weight, or can depend on an input or a weight."""
        tensor = unwrap_tensor(value)
        return tensor.is_meta or id(tensor) in self._tensor_owners or tensor.requires_grad

    def _to_meta(self, tensor: Tensor) -> Tensor:
        """Replace a weight or a literal with a meta tensor that is bound to a `weight` node."""
        if tensor.is_meta and id(tensor) not in self._tensor_owners:
            return tensor
        if id(tensor) not in self._meta_copies:
            meta_copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=_META_DEVICE)
            self._meta_copies[id(tensor)] = (tensor, meta_copy)
            self.bind_read_only(meta_copy, self._add_weight_node(tensor))
        return self._meta_copies[id(tensor)][1]

    def _add_weight_node(self, tensor: Tensor) -> int:
        if id(tensor) in self._tensor_owners:
            module_name, module, attribute_name = self._tensor_owners[id(tensor)]
            key = f"{module_name}.{attribute_name}".removeprefix(".")
            self.trace.weights[key] = (module, attribute_name)
        else:
            module_name, stem = self._prefix, "training_literal" if self._is_training else "literal"
            key = f"{module_name}._{stem}_{len(self.trace.literals)}".removeprefix(".")
            self.trace.literals[key] = tensor
            self.trace.needs_eager |= tensor.requires_grad
        return self.trace.graph.add_node(Node("weight", [], {"key": key}, module_name))


def _compute_literal(name: str, args: Args, kwargs: Kwargs, run: TorchFunction) -> object:
    """Evaluate a call that depends on no input or weight. Use the CPU, to get actual values."""
    if name.startswith("new_") and isinstance(args[0], Tensor):
        args = (torch.empty(0, dtype=args[0].dtype, device="cpu"), *args[1:])
    args, kwargs = tree_map_only(
        torch.device, lambda device: "cpu" if device == _META_DEVICE else device, (args, kwargs)
    )
    return run(*args, **kwargs)
