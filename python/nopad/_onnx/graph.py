"""Builds the nopad graph that ONNX nodes are lowered to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from nopad import _C
from nopad._graph import Graph, Json, Node, find_ancestors
from nopad._onnx.loader import Array, OnnxNode
from nopad._onnx.memory_budget import MemoryBudget
from nopad._onnx.views import Size, View, make_nchw_axes

MAX_JSON_NUMBER = 1e18  # The largest magnitude that a model file may store.
_BYTES_PER_JSON_CHARACTER = 16  # Attributes are kept both as text and as Python objects.


class NodeError(ValueError):
    """An error whose message already names the ONNX node."""


@dataclass
class ImportedNode(Node):
    source: OnnxNode | None  # The ONNX node that this node was lowered from.
    is_ragged: bool  # Whether the output has a separate height and width for each image.
    shape: list[int]
    # The image dimensions (0 is height, 1 is width) that the node's height and width scale with.
    image_dims: tuple[set[int], set[int]]

    @property
    def collapsed_dims(self) -> set[int]:
        """The `image_dims` whose length is 1 here. A `View` cannot track an axis of length 1."""
        pairs = zip(self.shape[2:], self.image_dims, strict=False)
        return {dim for length, dims in pairs if length == 1 for dim in dims}


class ImportedGraph:
    """A graph under construction. The operator registry checks each node and infers its shape."""

    def __init__(
        self,
        batch_size: int,
        channels: int,
        size: Size,
        dynamic_dims: set[int],
        budget: MemoryBudget,
    ) -> None:
        self.budget, self._batch_size, self._dynamic_dims = budget, batch_size, dynamic_dims
        self.source: OnnxNode | None = None  # The node that is being lowered.
        self.nodes: list[ImportedNode] = []
        self._builder = _C.GraphBuilder(channels, size)
        self._weights: dict[str, Tensor] = {}
        self._node_cache: dict[str, int] = {}
        self.input = self.emit("input", index=0)

    @property
    def _module_name(self) -> str:
        return self.source.name.strip("/").replace("/", ".") if self.source else "input"

    def add(self, op: str, *inputs: int | None, **attributes: object) -> int:
        """Add a node, or reuse an equal node, and return its index. Skip attributes set to None."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        for name, value in attributes.items():
            if isinstance(value, float) and not abs(value) <= MAX_JSON_NUMBER:
                raise ValueError(f"{name} must be within ±{MAX_JSON_NUMBER:g}, got {value:g}")
        attributes_json = json.dumps(attributes, allow_nan=False)
        if (key := f"{op} {inputs} {attributes_json}") in self._node_cache:
            return self._node_cache[key]
        self.budget.reserve(_BYTES_PER_JSON_CHARACTER * len(attributes_json), "the node")
        input_ids = [-1 if index is None else index for index in inputs]
        context = f"{self.source} after lowering" if self.source else "the input"
        try:
            index, is_ragged, shape = self._builder.add(op, input_ids, attributes_json, context)
        except ValueError as error:
            raise NodeError(str(error)) from None
        dims = self._infer_image_dims(op, inputs, attributes) if is_ragged else (set(), set())
        fields = (op, list(inputs), json.loads(attributes_json), self._module_name)
        self.nodes.append(ImportedNode(*fields, self.source, is_ragged, shape, dims))
        if self.nodes[-1].collapsed_dims & self._dynamic_dims:
            size = self.nodes[0].shape[2:]
            raise ValueError(f"a dynamic dimension of a {size} image must not shrink to one pixel")
        self._node_cache[key] = index
        return index

    def emit(self, op: str, *inputs: int | None, **attributes: object) -> View:
        """Add a node, and return the NCHW view of its output."""
        return self.make_view(self.add(op, *inputs, **attributes))

    def _infer_image_dims(
        self, op: str, inputs: Sequence[int | None], attributes: Json
    ) -> tuple[set[int], set[int]]:
        producers = [self.nodes[index] for index in inputs if index is not None]
        dims = [producer.image_dims for producer in producers if producer.is_ragged]
        if op == "input":
            return {0}, {1}
        if op == "join_tokens":
            return set().union(*chain(*dims)), set()
        if op == "interpolate":
            return (set(), set()) if attributes.get("size") else producers[-1].image_dims
        return dims[0]

    def has_dynamic_shape(self, view: View) -> bool:
        return any(dims & self._dynamic_dims for dims in self.nodes[view.node].image_dims)

    def add_weight(self, array: Array) -> int:
        self.budget.reserve(4 * array.size, f"the weight of shape {list(array.shape)}")
        key = f"{self._module_name}.{len(self._weights)}"
        self._weights[key] = torch.from_numpy(np.array(array, np.float32, order="C"))
        self._builder.add_weight(key, self._weights[key])
        return self.add("weight", key=key)

    def get_weight(self, node: int) -> Array:
        return self._weights[self.nodes[node].attributes["key"]].numpy()

    def make_view(self, node: int) -> View:
        _, channels, height, width = self.nodes[node].shape
        axes = make_nchw_axes(self._batch_size, channels, (height, width))
        return View(node, (height, width), axes, np.arange(channels))

    def is_channel_permutation(self, view: View) -> bool:
        return np.array_equal(np.sort(view.channels), np.arange(self.nodes[view.node].shape[1]))

    def materialize(self, view: View) -> int:
        """Return a node whose output has exactly the channels of `view`, in that order."""
        node, channels = self.nodes[view.node], view.channels
        if np.array_equal(channels, np.arange(node.shape[1])):
            return view.node
        if (np.diff(channels) == 1).all():
            start = int(channels[0])
            return self.add("narrow", view.node, dim=1, start=start, length=len(channels))
        if node.op == "conv2d" and node.attributes["groups"] == 1:
            return self._select_filters(view)
        return self.add("select_channels", view.node, channels=channels.tolist())

    def _select_filters(self, view: View) -> int:
        """Return a copy of the convolution `view.node` that computes only `view.channels`."""
        if (key := f"filters {view.node} {view.channels.tolist()}") not in self._node_cache:
            conv = self.nodes[view.node]
            inputs = conv.named_inputs
            filter_bytes = self.get_weight(inputs["weight"])[0].nbytes
            self.budget.check_capacity(filter_bytes * len(view.channels), "the weight")
            for name in ("weight", "bias"):
                if name in inputs:
                    inputs[name] = self.add_weight(self.get_weight(inputs[name])[view.channels])
            operands = [inputs.get(name) for name in conv.name_inputs(conv.inputs)]
            self._node_cache[key] = self.add("conv2d", *operands, **conv.attributes)
        return self._node_cache[key]

    def extract_subgraph(self, outputs: list[tuple[str, int]]) -> tuple[Graph, dict[str, Tensor]]:
        """Return the nodes and the weights that `outputs` depend on."""
        graph, new_indices = Graph(), dict[int, int]()
        for index in find_ancestors(self.nodes, (index for _, index in outputs)):
            node = self.nodes[index]
            inputs = [None if i is None else new_indices[i] for i in node.inputs]
            new_indices[index] = graph.add_node(Node(node.op, inputs, node.attributes, node.module))
        graph.outputs = [(name, new_indices[index]) for name, index in outputs]
        keys = [node.attributes["key"] for node in graph.nodes if node.op == "weight"]
        return graph, {key: self._weights[key] for key in keys}
