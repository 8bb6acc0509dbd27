"""Reads and validates an ONNX file."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from nopad._onnx.external_data import count_bytes, list_external_tensors, load_external_tensor

Array = NDArray[Any]

# test_random_models.py tests each opset against ONNX Runtime, whose newest opset is MAX_OPSET.
MIN_OPSET, MAX_OPSET = 11, 28
MAX_IMAGE_SIZE = 8192
_MAX_BYTES = 2 << 30  # The limit on the file together with its external data.
_MAX_NODES = 20_000
_DEFAULT_DOMAINS = ("", "ai.onnx")
_INPUT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@dataclass(frozen=True, eq=False)
class OnnxNode:
    proto: onnx.NodeProto
    name: str
    op: str
    inputs: list[str]  # An omitted optional input has an empty name.
    outputs: list[str]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"


@dataclass
class OnnxFile:
    nodes: list[OnnxNode]  # In topological order.
    initializers: dict[str, Array]
    input: str
    input_shape: list[int]  # A dynamic axis has length 0.
    outputs: list[str]
    metadata: dict[str, str]
    opset: int
    byte_count: int  # Includes the external data.

    def __post_init__(self) -> None:
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}

    def find_required_nodes(self, names: Iterable[str], known: Collection[str]) -> list[OnnxNode]:
        """Return the nodes that compute the values `names` from the `known` values, in order."""
        required, nodes = set(names), []
        for node in reversed(self.nodes):
            if any(name in required and name not in known for name in node.outputs):
                nodes.append(node)
                required.update(filter(None, node.inputs))
        return nodes[::-1]


def check_attributes(node: OnnxNode, supported: Collection[int | str]) -> None:
    for name in node.attributes:
        if name not in supported:
            raise ValueError(f"attribute {name!r} is not supported")


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def upcast_half(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def read_onnx(path: Path) -> OnnxFile:
    model, byte_count = _load_proto(path)
    graph = model.graph
    opset = max((x.version for x in model.opset_import if x.domain in _DEFAULT_DOMAINS), default=0)
    max_opset = min(MAX_OPSET, onnx.defs.onnx_opset_version())
    if not MIN_OPSET <= opset <= max_opset:
        raise ValueError(
            f"unsupported opset {opset}: export with an opset from {MIN_OPSET} to {max_opset}"
        )
    if len(graph.node) > _MAX_NODES:
        raise ValueError(f"the graph has {len(graph.node)} nodes, over the limit of {_MAX_NODES}")
    nodes = [_parse_node(proto, index) for index, proto in enumerate(graph.node)]
    for node in nodes:
        if node.op.startswith("QLinear") or node.op.endswith(("izeLinear", "Integer")):
            raise ValueError(f"{node} is quantized: use a floating-point export")
    initializers = {x.name: upcast_half(onnx.numpy_helper.to_array(x)) for x in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializers]
    if len(inputs) != 1:
        raise ValueError(f"the graph must have one input, got {[value.name for value in inputs]}")
    input_name, input_type = inputs[0].name, inputs[0].type.tensor_type
    input_shape = [max(dim.dim_value, 0) for dim in input_type.shape.dim]
    if len(input_shape) != 4:
        raise ValueError(f"the input must be a 4-D batch of images, got shape {input_shape}")
    if input_type.elem_type not in _INPUT_TYPES:
        dtype = onnx.TensorProto.DataType.Name(input_type.elem_type).lower()
        raise ValueError(f"the input must be float32, float16 or bfloat16, got {dtype}")
    names = [input_name, *initializers, *(name for node in nodes for name in node.outputs if name)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"the value {name!r} is defined {count} times")
    nodes, outputs = _sort_topologically(nodes), [value.name for value in graph.output]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return OnnxFile(
        nodes, initializers, input_name, input_shape, outputs, metadata, opset, byte_count
    )


def _load_proto(path: Path) -> tuple[onnx.ModelProto, int]:
    """Return the model with its external data, and the size of both in bytes."""
    if not path.is_file():
        raise ValueError("not a regular file" if path.exists() else "no such file")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"the file size is over the limit of {_MAX_BYTES >> 30} GiB")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError("the file is truncated, corrupt or not in ONNX format") from error
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise ValueError("the file is truncated or contains no graph")
    external_tensors = list_external_tensors(model)
    byte_count = path.stat().st_size + sum(map(count_bytes, external_tensors))
    if byte_count > _MAX_BYTES:
        raise ValueError(f"the weights are over the limit of {_MAX_BYTES >> 30} GiB")
    for tensor in external_tensors:
        load_external_tensor(tensor, path)
    if model.functions:
        raise ValueError("local functions are not supported: export without them, or inline them")
    return model, byte_count


def _parse_node(proto: onnx.NodeProto, index: int) -> OnnxNode:
    attributes = {x.name: onnx.helper.get_attribute_value(x) for x in proto.attribute}
    attributes = {name: x.decode() if isinstance(x, bytes) else x for name, x in attributes.items()}
    op = proto.op_type if proto.domain in _DEFAULT_DOMAINS else f"{proto.domain}.{proto.op_type}"
    name = proto.name or f"#{index}"
    return OnnxNode(proto, name, op, list(proto.input), list(proto.output), attributes)


def _sort_topologically(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Sort `nodes` if needed: converters to float16 append their Cast nodes out of order."""
    producers = {name: i for i, node in enumerate(nodes) for name in node.outputs if name}
    predecessors = {
        index: [producers[name] for name in node.inputs if name in producers]
        for index, node in enumerate(nodes)
    }
    if all(source < index for index, sources in predecessors.items() for source in sources):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(predecessors).static_order()]
    except CycleError as error:
        raise ValueError("the graph has a cycle") from error
