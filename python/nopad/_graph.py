"""A network's dataflow graph, and its conversion to and from the JSON of a model file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

_LAYER_INPUTS = ("input", "weight", "bias", "running_mean", "running_var")
_NORM_OPS = ("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm")
_LAYER_OPS = ("conv2d", "linear", *_NORM_OPS)


@dataclass
class Node:
    op: str
    inputs: list[int | None]  # Indices of earlier nodes. None is an omitted optional input.
    attributes: Json  # Stored under the key "settings".
    module: str  # The qualified name of the module that the node came from.

    def name_inputs(self, values: Sequence[T]) -> dict[str, T]:
        """Return {torch's parameter name of input i: values[i]}.

        An operator outside `_LAYER_OPS` has only two named inputs, "input" and "other".
        """
        names = _LAYER_INPUTS if self.op in _LAYER_OPS else ("input", "other")
        return dict(zip(names, values, strict=False))

    @property
    def named_inputs(self) -> dict[str, int]:
        inputs = self.name_inputs(self.inputs)
        return {name: index for name, index in inputs.items() if index is not None}

    @property
    def input_indices(self) -> list[int]:
        return [index for index in self.inputs if index is not None]


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # In topological order.
    outputs: list[tuple[str, int]] = field(default_factory=list)  # Names and node indices.
    is_traced: bool = False  # False if imported from ONNX. Only a traced graph stores `structure`.
    structure: Json | None = None  # The nesting of the outputs: see `_tracing.structure.flatten`.

    @classmethod
    def from_json(cls, graph: Json) -> Self:
        nodes = [
            Node(node["op"], node["inputs"], node["settings"], node["module"])
            for node in graph["nodes"]
        ]
        outputs = [(name, index) for name, index in graph["outputs"]]
        return cls(nodes, outputs, "structure" in graph, graph.get("structure"))

    def to_json(self) -> Json:
        nodes = [
            {
                "op": node.op,
                "inputs": node.inputs,
                "settings": node.attributes,
                "module": node.module,
            }
            for node in self.nodes
        ]
        graph: Json = {"nodes": nodes, "outputs": self.outputs}
        return graph | {"structure": self.structure} if self.is_traced else graph

    @property
    def output_indices(self) -> list[int]:
        return [index for _, index in self.outputs]

    def add_node(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1


def find_ancestors(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """Return the indices of `roots` and of all nodes that they depend on, in ascending order."""
    ancestors = set(roots)
    for index in reversed(range(len(nodes))):
        if index in ancestors:
            ancestors.update(nodes[index].input_indices)
    return sorted(ancestors)
