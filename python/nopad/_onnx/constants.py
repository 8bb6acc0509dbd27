"""Constant folding: evaluates the nodes that do not depend on pixel values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from nopad._onnx.loader import Array, OnnxNode, check_attributes
from nopad._onnx.memory_budget import MemoryBudget
from nopad._onnx.reference import evaluate_node

# Each element of a constant has an "origin" tag: STATIC if independent of the image size, a value
# of `encode_origin` if a copy of a feature map's height or width, and otherwise DERIVED.
STATIC, DERIVED = 0, -1

# These operators only rearrange the elements of their first input, or of all inputs for Concat.
_DATA_MOVEMENT_OPS = "Cast Concat Flatten Gather Identity Reshape Slice Split Squeeze Unsqueeze"
# These operators take time about linear in their output size, so the memory budget bounds it.
_COMPUTE_OPS = """
    Abs Add And ArgMax CastLike Ceil Clip Constant ConstantOfShape Conv Cos Div Equal Exp Expand
    Floor GatherElements GatherND Greater GreaterOrEqual Less LessOrEqual Log Max Min Mod Mul Neg
    NonMaxSuppression NonZero Not Or Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum Relu Round ScatterElements ScatterND Sigmoid Sign Sin Size Softmax Sqrt Sub
    Tile TopK Transpose Trilu Where Xor"""
# The output size of these operators depends on the values of their inputs.
_EXPANDING_OPS = ("Range", "Tile", "Expand", "ConstantOfShape", "Pad")
_ATTRIBUTES = {
    "ArgMax": "axis keepdims select_last_index",
    "Cast CastLike": "to saturate round_mode",
    "Concat Flatten Gather GatherElements Softmax": "axis",
    "Constant": "value value_float value_floats value_int value_ints",
    "ConstantOfShape": "value",
    "Conv": "auto_pad dilations group kernel_shape pads strides",
    "GatherND": "batch_dims",
    "Mod": "fmod",
    "NonMaxSuppression": "center_point_box",
    "Pad": "mode",
    "Range": "stash_type",
    "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum": "axes keepdims noop_with_empty_axes",
    "Reshape": "allowzero",
    "ScatterElements ScatterND": "axis reduction",
    "Split": "axis num_outputs split",
    "Squeeze Unsqueeze": "axes",
    "TopK": "axis largest sorted",
    "Transpose": "perm",
    "Trilu": "upper",
}
# Maps each operator to the attributes that onnx's reference evaluator is known to implement.
FOLDABLE_OPS: dict[str, list[str]] = {op: [] for op in _DATA_MOVEMENT_OPS.split()}
FOLDABLE_OPS |= {op: [] for op in _COMPUTE_OPS.split()}
FOLDABLE_OPS |= {op: names.split() for ops, names in _ATTRIBUTES.items() for op in ops.split()}

_MAX_SHAPE_LENGTH = 64  # Shape inference gets the values of arrays up to this size.
_MAX_NMS_BOXES = 1000  # The reference NMS is a Python loop.
_MAX_TRAFFIC_RATIO = 64  # The limit on (bytes read + bytes written) / the memory budget.


def encode_origin(node: int, dim: int) -> int:
    """Return the origin tag for the height (`dim` 0) or the width (`dim` 1) of `node`."""
    return 2 * node + dim + 1


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor whose value is known for the example input shape with which the file is imported."""

    array: Array
    origins: Array | None = None  # Has the shape of `array`. None means all STATIC.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_static(self) -> bool:
        return self.origins is None or not self.origins.any()

    def get_origins(self) -> Array:
        return np.zeros(self.shape, np.int64) if self.origins is None else self.origins


class ConstantFolder:
    """Folds nodes within a budget, so that a small file cannot take unbounded memory or time."""

    def __init__(self, opset: int, budget: MemoryBudget) -> None:
        self._opset, self._budget = opset, budget
        self._remaining_bytes = _MAX_TRAFFIC_RATIO * budget.capacity

    def fold(self, node: OnnxNode, operands: Sequence[Constant | None]) -> list[Constant]:
        check_attributes(node, FOLDABLE_OPS[node.op])
        inputs = {name: value for name, value in zip(node.inputs, operands, strict=True) if value}
        arrays = {name: value.array for name, value in inputs.items()}
        self._check_inputs(node, [arrays[name] for name in node.inputs if name])
        if node.op not in ("Constant", "Cast", "Identity"):
            self._check_output_sizes(node, arrays)
        outputs = evaluate_node(node, arrays, self._opset)
        self._remaining_bytes -= sum(array.nbytes for array in (*outputs, *arrays.values()))
        if self._remaining_bytes < 0:
            raise ValueError("constant folding is over the limit of bytes processed for this file")
        dynamic_inputs = {name for name, value in inputs.items() if not value.is_static}
        if not dynamic_inputs:
            return [Constant(output) for output in outputs]
        data_inputs = node.inputs if node.op == "Concat" else node.inputs[:1]
        copies_sizes = node.op in _DATA_MOVEMENT_OPS.split() and dynamic_inputs <= set(data_inputs)
        if not copies_sizes or outputs[0].itemsize < 4:  # A size can overflow a 16-bit type.
            origins = [np.broadcast_to(DERIVED, output.shape) for output in outputs]
        elif node.op == "Cast":
            origins = [inputs[node.inputs[0]].get_origins()]
        else:
            arrays |= {name: inputs[name].get_origins() for name in data_inputs}
            origins = evaluate_node(node, arrays, self._opset)
        return [Constant(*pair) for pair in zip(outputs, origins, strict=True)]

    def _check_inputs(self, node: OnnxNode, inputs: list[Array]) -> None:
        """Reject the inputs on which the reference evaluator is slow, too large or wrong."""
        match node.op, inputs:
            case "Cast", [data]:
                self._budget.check_capacity(8 * data.size, "the output")
            case "NonZero", [data]:
                index_count = data.ndim * int(np.count_nonzero(data))
                self._budget.check_capacity(8 * index_count, "the output")
            case "NonMaxSuppression", [boxes, scores, *_]:
                if (count := boxes.size * scores.shape[1] / 4) > _MAX_NMS_BOXES:
                    raise ValueError(f"expected at most {_MAX_NMS_BOXES} candidates, got {count:g}")
            case "Pad", [_, pads, *_] if (pads < 0).any():
                raise ValueError(f"the pads of a constant must be non-negative, got {pads}")
            case "Conv", [_, weight, *_]:
                if weight.size != weight.shape[1] or any(node.attributes.get("pads", [])):
                    raise ValueError("a Conv of constants must have one 1x1 filter and no pads")
                auto_pad = node.attributes.get("auto_pad", "NOTSET")
                if auto_pad != "NOTSET" and max(node.attributes.get("strides", [1])) > 1:
                    raise ValueError(f"a strided Conv of constants cannot have auto_pad {auto_pad}")

    def _check_output_sizes(self, node: OnnxNode, arrays: dict[str, Array]) -> None:
        types, values = {}, {}
        for name, array in arrays.items():
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            types[name] = helper.make_tensor_type_proto(dtype, array.shape)
            if array.size <= _MAX_SHAPE_LENGTH:
                values[name] = numpy_helper.from_array(array)
        opsets = [helper.make_opsetid("", self._opset)]
        schema = onnx.defs.get_schema(node.op, self._opset)
        outputs = shape_inference.infer_node_outputs(schema, node.proto, types, values, opsets)
        for output in (proto.tensor_type for proto in outputs.values()):
            shape = [d.dim_value if d.HasField("dim_value") else None for d in output.shape.dim]
            if None in shape and node.op in _EXPANDING_OPS:
                raise ValueError(f"cannot infer the output shape, got {shape}")
            item_size = helper.tensor_dtype_to_np_dtype(output.elem_type).itemsize
            byte_count = item_size * math.prod(max(length or 1, 1) for length in shape)
            self._budget.check_capacity(byte_count, f"the output of shape {shape}")
