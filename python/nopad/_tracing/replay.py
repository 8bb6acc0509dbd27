"""A module that interprets a saved graph with torch functions, like `torch.fx.Interpreter`.

A model file contains no Python code, so `nopad.load` substitutes a `TracedModule` for each custom
module. A `TracedModule` accepts ragged batches and dense tensors, and can be traced again.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nopad._batches.functions import pad_same
from nopad._batches.functions.graph_ops import call_graph_op
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Graph, Json, Node
from nopad._tracing.state import HOOK_DICTS
from nopad._tracing.structure import GraphValue, unflatten


class WeightContainer(nn.Module):
    """Stores the weights of a submodule that is inlined in the graph, under their original keys."""

    def forward(self, *_: object) -> NoReturn:
        raise NotImplementedError("this module only stores weights: call its TracedModule ancestor")


class TracedModule(nn.Module):
    """Replays a graph. Its convolutions, linear layers and batch norms are real submodules."""

    def __init__(self, name: str, entry: Json, tensors: dict[str, Tensor]) -> None:
        """`entry` is graphs[name] in the model file, where `name` is the submodule's path."""
        super().__init__()
        self._name = name
        modes = [mode for mode in ("inference", "training") if mode in entry]
        self._graphs = {mode: Graph.from_json(entry[mode]) for mode in modes}
        for key, role in entry["tensors"]:
            *path, tensor_name = key.removeprefix(name + ".").split(".")
            owner: nn.Module = self
            for child_name in path:
                if not isinstance(getattr(owner, child_name, None), WeightContainer):
                    owner.add_module(child_name, WeightContainer())
                owner = owner.get_submodule(child_name)
            if role == "parameter":
                owner.register_parameter(tensor_name, nn.Parameter(tensors[key]))
            else:
                owner.register_buffer(tensor_name, tensors[key], persistent=role == "buffer")
        # The windowed attention operators have no implementation for dense tensors.
        self._needs_ragged = "to_windows" in {node.op for node in self._graphs["inference"].nodes}
        self._layer_paths: set[str] = set()
        self._frozen_norm_paths: list[str] = []
        self._rebuild_layers()
        self._container_paths = [
            path for path, module in self.named_modules() if isinstance(module, WeightContainer)
        ]
        self.train()

    def check_trainable(self) -> None:
        if "training" not in self._graphs:
            raise ValueError(
                f"{self._name} cannot train as it did before saving, because the file has only "
                "its eval-mode graph. Build the model from its source code, and load this model's "
                "state_dict or resume the run with nopad.train(model, resume=True). To train with "
                f"frozen norms and no dropout instead, call model.{self._name}.train_as_in_eval()"
            )

    def train_as_in_eval(self) -> None:
        self._graphs.setdefault("training", self._graphs["inference"])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for path in self._frozen_norm_paths:
            self.get_submodule(path).eval()
        return self

    def forward(self, input: GraphValue | Sequence[GraphValue]) -> object:
        self._check_containers_unmodified()
        if self.training:
            self.check_trainable()
        graph = self._graphs["training" if self.training else "inference"]
        if self._needs_ragged and isinstance(input, Tensor):
            output = self._run_graph(graph, [ImageBatch.from_list(input)])
            return tree_map_only(ImageBatch, ImageBatch.to_padded, output)
        return self._run_graph(graph, input if isinstance(input, Sequence) else [input])

    def _run_graph(self, graph: Graph, inputs: Sequence[GraphValue]) -> object:
        last_uses = {i: user for user, node in enumerate(graph.nodes) for i in node.input_indices}
        last_uses |= dict.fromkeys(graph.output_indices, len(graph.nodes))
        values: list[object] = []
        for index, node in enumerate(graph.nodes):
            if node.op == "input":
                values.append(inputs[node.attributes["index"]])
            elif node.op == "weight":
                path, name = self._split_weight_key(node)
                is_in_layer = path in self._layer_paths  # The layer reads its own weights.
                values.append(None if is_in_layer else getattr(self.get_submodule(path), name))
            else:
                operands = [None if i is None else values[i] for i in node.inputs]
                values.append(self._run_node(graph, node, operands))
            for input_index in node.input_indices:
                if last_uses[input_index] == index:
                    values[input_index] = None
        return unflatten((values[index] for index in graph.output_indices), graph.structure)

    def _run_node(self, graph: Graph, node: Node, operands: list[Any]) -> object:
        on_channels = node.attributes.get("on_channels")  # A last-axis layer on an NCHW input.
        if on_channels:
            operands[0] = operands[0].permute(0, 2, 3, 1)
        owners = self._get_weight_owners(graph, node)
        layer_paths = [path for path in owners if path in self._layer_paths]
        if not layer_paths:
            output = _call_torch_function(node, operands)
        elif node.op == "count":
            return None  # The batch norm increments num_batches_tracked itself.
        else:
            output = self.get_submodule(layer_paths[0])(operands[0])
        return output.permute(0, 3, 1, 2) if on_channels else output

    def _split_weight_key(self, weight_node: Node) -> tuple[str, str]:
        """Return the path of the weight's submodule, and the weight's attribute name."""
        path, _, name = weight_node.attributes["key"].removeprefix(self._name + ".").rpartition(".")
        return path, name

    def _get_weight_owners(self, graph: Graph, node: Node) -> list[str]:
        """Return the paths of the submodules whose weights `node` reads."""
        sources = (graph.nodes[index] for index in node.input_indices)
        return [self._split_weight_key(source)[0] for source in sources if source.op == "weight"]

    def _check_containers_unmodified(self) -> None:
        for path in self._container_paths:
            module = self.get_submodule(path)
            has_hooks = any(vars(module)[name] for name in HOOK_DICTS)
            if has_hooks or "forward" in vars(module) or type(module) is not WeightContainer:
                raise ValueError(
                    f"{self._name}.{path} was loaded as part of a graph, so it cannot be hooked, "
                    "patched or replaced; its convolutions, linear layers and batch norms can"
                )

    def _rebuild_layers(self) -> None:
        """Replace each container that acts as a Conv2d, Linear or BatchNorm2d with that layer."""
        consumers = defaultdict(list)
        for graph in self._graphs.values():
            for node in graph.nodes:
                for path in self._get_weight_owners(graph, node):
                    if path and node.op != "count":
                        consumers[path].append((graph, node))
        for path, path_consumers in consumers.items():
            container = self.get_submodule(path)
            layer = _build_layer(container, f"{self._name}.{path}", path_consumers)
            if layer is None:
                continue
            parameters = container.named_parameters(recurse=False, remove_duplicate=False)
            for name, parameter in parameters:
                layer.register_parameter(name, parameter)
            for name, buffer in container.named_buffers(recurse=False, remove_duplicate=False):
                layer.register_buffer(name, buffer)
            self.set_submodule(path, layer)
            self._layer_paths.add(path)
            _, last_consumer = path_consumers[-1]  # The training graph, if present, comes last.
            # "uses_input" is F.batch_norm's `training`.
            if last_consumer.op == "batch_norm" and not last_consumer.attributes["uses_input"]:
                self._frozen_norm_paths.append(path)


def _build_layer(
    container: nn.Module, name: str, consumers: list[tuple[Graph, Node]]
) -> nn.Module | None:
    """Return a meta-device layer if all nodes in `consumers` are the same layer call, else None."""
    state, (_, last_consumer) = container.state_dict(keep_vars=True), consumers[-1]
    op, attributes = last_consumer.op, last_consumer.attributes
    expected_keys = {key: f"{name}.{key}" for key in state if key != "num_batches_tracked"}
    # These attributes of a batch norm differ between the inference and training graphs.
    ignored = dict.fromkeys(("uses_input", "momentum"))
    for graph, node in consumers:
        keys = {
            input_name: graph.nodes[index].attributes.get("key")
            for input_name, index in node.named_inputs.items()
            if input_name != "input"
        }
        if (node.op, node.attributes | ignored, keys) != (op, attributes | ignored, expected_keys):
            return None
    if not isinstance(state.get("weight"), nn.Parameter):
        return None
    shape, has_bias = tuple(state["weight"].shape), "bias" in state
    if op == "conv2d":
        in_channels = shape[1] * attributes["groups"]
        kernel = (shape[2], shape[3])
        return nn.Conv2d(in_channels, shape[0], kernel, **attributes, bias=has_bias, device="meta")
    if op == "linear":
        return nn.Linear(shape[1], shape[0], has_bias, device="meta")
    if op == "batch_norm" and len(state) == 5:  # weight, bias and three running statistics
        return _AnyRankBatchNorm(shape[0], attributes["eps"], attributes["momentum"], device="meta")
    return None


class _AnyRankBatchNorm(nn.BatchNorm2d):
    """Accepts any input rank, because a graph does not distinguish BatchNorm1d from BatchNorm2d."""

    def _check_input_dim(self, input: Tensor) -> None: ...


def _call_torch_function(node: Node, operands: list[Any]) -> Any:
    op = node.op
    input: Any = operands[0] if operands else None
    attributes = {name: value for name, value in node.attributes.items() if name != "on_channels"}
    if attributes.get("shape", [])[:1] == [-1]:  # -1 is the batch size.
        attributes["shape"] = [input.shape[0], *attributes["shape"][1:]]
    match op:
        case "batch_norm" | "instance_norm":
            flag_name = "training" if op == "batch_norm" else "use_input_stats"
            attributes[flag_name] = attributes.pop("uses_input")
            return getattr(F, op)(**node.name_inputs(operands), **attributes)
        case "group_norm" | "layer_norm" | "rms_norm":
            return getattr(F, op)(**node.name_inputs(operands), **attributes)
        case "mean" | "sum" | "amax" | "amin" | "norm" | "var" | "std":
            return getattr(input, op)(keepdim=True, **attributes)
        case "interpolate" if len(operands) == 2:
            _, size_reference = operands
            return F.interpolate(input, size_reference.shape[2:], **attributes)
        case "pad" if attributes.pop("is_lowest", False):  # JSON cannot store value=-inf.
            return F.pad(input, value=-torch.inf, **attributes)
        case "narrow":
            start, length = attributes["start"], attributes["length"]
            return input[(*[slice(None)] * attributes["dim"], slice(start, start + length))]
        case "number":  # A scalar constant.
            return attributes["value"]
        case "count":  # Increments a counter, such as num_batches_tracked.
            return input.add_(1)
        case "detach":
            return input.detach()
        case "bernoulli":
            return input.new_empty(attributes["shape"]).bernoulli_(attributes["p"])
        case "uniform":
            return input.new_empty(attributes["shape"]).uniform_()
        case "cat":
            return torch.cat(operands, **attributes)
        case "pad_same":
            return pad_same(input, **attributes)
    if function := getattr(F, op, None) or getattr(torch, op, None):
        return function(*operands, **attributes)
    return call_graph_op(op, *operands, **attributes)
