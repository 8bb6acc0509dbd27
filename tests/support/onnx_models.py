"""Writes small ONNX files with the input "x" and the output "y"."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def save_model(directory, nodes, constants=None, shape=(1, 1, "h", "w"), opset=19):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(data), key) for key, data in (constants or {}).items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    path = directory / "model.onnx"
    onnx.save(model, path)
    return path
