"""Finds the nodes of a static export that are correct only at the exported size.

An exporter replaces `x.shape[2]` with a constant, so only its value identifies such a node. An
ambiguous value counts as a size, since running at the exported size is always correct.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from nopad._graph import find_ancestors
from nopad._onnx.graph import ImportedGraph, ImportedNode
from nopad._onnx.interpreter import Interpreter
from nopad._onnx.pointwise import ARITHMETIC_OPS

# Smaller sizes are ignored, because constants such as 2 and 1/4 are common for other reasons.
_MIN_SIZE = 5


def find_size_dependence(interpreter: Interpreter, outputs: Iterable[int]) -> str | None:
    """Describe the first ancestor of the nodes `outputs` that has the exported size baked in."""
    if len(interpreter.dynamic_dims) == 2:
        return None
    graph = interpreter.graph
    nodes = [graph.nodes[index] for index in find_ancestors(graph.nodes, outputs)]
    attention_scales = _collect_attention_scales(graph, nodes)
    size_values: dict[float, str] = {}
    for node in nodes:
        reason = _explain_fixed_geometry(graph, node)
        for value in _collect_scalars(graph, node):
            if value not in (0, 1) and not any(_is_close(value, x) for x in attention_scales):
                reason = reason or _explain_scalar(value, size_values)
        if reason:
            return f"{node.source} {reason}"
        if node.is_ragged:
            size_values.update(_list_size_values(*node.shape[1:]))
    return None


def _explain_fixed_geometry(graph: ImportedGraph, node: ImportedNode) -> str | None:
    attributes = node.attributes
    if node.collapsed_dims:
        return (
            f"outputs a feature map of size {node.shape[2:]}, in which a length of 1 is ambiguous"
        )
    if node.op == "interpolate" and "size" in attributes:
        return f"resizes to the fixed size {attributes['size']}"
    if node.op == "sum" and attributes["dim"][-1] == 3:
        # A later division by the pixel count is undetectable if it is folded into a weight.
        return "sums over all pixels, so its output grows with the image size"
    if node.op in ("avg_pool2d", "max_pool2d") and not any(attributes["padding"]):
        size = graph.nodes[node.named_inputs["input"]].shape[2:]
        windows = zip(size, attributes["kernel_size"], attributes["stride"], strict=True)
        for length, kernel, stride in windows:
            # A global or adaptive pool is exported in this form.
            if kernel == length > 2 or (kernel == stride >= _MIN_SIZE and length % kernel == 0):
                return f"has a kernel of {kernel}, which matches a feature map of size {size}"
    return None


def _collect_attention_scales(graph: ImportedGraph, nodes: list[ImportedNode]) -> set[float]:
    """Return the factors by which exporters scale queries and keys. They are not sizes."""
    head_dims = {
        graph.nodes[node.named_inputs["input"]].shape[1] // node.attributes["heads"]
        for node in nodes
        if node.op == "attention"
    }
    return {head_dim**power for head_dim in head_dims for power in (0.5, -0.5, 0.25, -0.25)}


def _collect_scalars(graph: ImportedGraph, node: ImportedNode) -> Iterator[float]:
    """Yield the magnitude of each scalar operand of `node` that may be a size."""
    # The constants of other operators, such as Clip and HardSigmoid, are never sizes.
    if node.source is None or node.source.op not in (*ARITHMETIC_OPS, "MatMul"):
        return
    if node.op == "attention":
        yield abs(node.attributes["scale"])
    for index in node.input_indices:
        if graph.nodes[index].op == "number":
            yield abs(graph.nodes[index].attributes["value"])
        elif graph.nodes[index].op == "weight":
            weight = graph.get_weight(index)
            if weight.min() == weight.max():
                yield abs(float(weight.flat[0]))


def _list_size_values(channels: int, height: int, width: int) -> Iterator[tuple[float, str]]:
    """Yield the values that networks compute from a feature map's shape, with descriptions."""
    area, suffix = height * width, f"of a feature map of size [{height}, {width}]"
    counts = {"the height": height, "the width": width, "the area": area}
    counts |= {"the area minus 1": area - 1, "the element count": channels * area}
    counts |= {"the element count minus 1": channels * area - 1}
    if area >= _MIN_SIZE**2:
        yield math.sqrt(area), f"the square root of the area {suffix}"
    if area >= _MIN_SIZE:
        yield area / (area - 1), f"Bessel's correction for the area {suffix}"
    yield from ((n, f"{name} {suffix}") for name, n in counts.items() if n >= _MIN_SIZE)


def _explain_scalar(value: float, size_values: dict[float, str]) -> str | None:
    for size_value, description in size_values.items():
        if _is_close(value, size_value):
            return f"has the constant {value:g}, which is {description}"
        if _is_close(value, 1 / size_value):
            return f"has the constant {value:g}, which is the reciprocal of {description}"
    return None


def _is_close(value: float, exact: float) -> bool:
    """Return whether `value` is `exact` rounded to float32 or float16."""
    with np.errstate(over="ignore"):
        return math.isclose(value, exact, rel_tol=3e-7) or value == float(np.float16(exact))
