"""Evaluates one ONNX node on NumPy arrays, with the semantics of ONNX Runtime."""

import math

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

from nopad._onnx.loader import Array, OnnxNode, upcast_half


def evaluate_node(node: OnnxNode, arrays: dict[str, Array], opset: int) -> list[Array]:
    """Run onnx's reference evaluator, except in the cases where it differs from ONNX Runtime."""
    match node.op, [arrays.get(name) for name in node.inputs]:
        case "Cast", [np.ndarray() as data] if node.attributes["to"] == onnx.TensorProto.FLOAT16:
            return [data.astype(np.float32)]
        case "Squeeze" | "Unsqueeze", [np.ndarray() as data, *rest]:
            axes = rest[0] if rest and rest[0] is not None else node.attributes.get("axes", ())
            if node.op == "Squeeze":
                return [data.squeeze(tuple(axes) or None)]
            return [np.expand_dims(data, tuple(axes))]
        case "Softmax", [np.ndarray() as data] if opset < 13:
            rows = data.reshape(math.prod(data.shape[: node.attributes.get("axis", 1)]), -1)
            return [torch.tensor(rows).softmax(1).numpy().reshape(data.shape)]
        case "Slice", [np.ndarray() as data, np.ndarray() as starts, np.ndarray() as ends, *rest]:
            return [_slice_array(data, starts, ends, *rest)]
    graph = onnx.GraphProto(node=[node.proto])  # A bare node would run in the newest opset.
    with np.errstate(all="ignore"):
        outputs = ReferenceEvaluator(graph, opsets={"": opset}).run(node.outputs, arrays)
    return [upcast_half(np.asarray(output)) for output in outputs]


def _slice_array(
    data: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    slices = [slice(None)] * data.ndim
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = index if axes is None else axes[index]
        step = 1 if steps is None else int(steps[index])
        is_unbounded = end in (2**31 - 1, 2**63 - 1)  # In ONNX Runtime, for any sign of step.
        # Unlike NumPy, ONNX clamps the start of a backward slice to the first element.
        slices[axis] = slice(max(start, -data.shape[axis]), None if is_unbounded else end, step)
    return data[tuple(slices)]
