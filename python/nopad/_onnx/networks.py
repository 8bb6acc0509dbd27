"""Imports a convolutional ONNX model for `nopad.Network`, which returns its raw outputs."""

from torch import Tensor

from nopad._graph import Graph, Json
from nopad._onnx.interpreter import Interpreter, parse_input_shape
from nopad._onnx.loader import OnnxFile
from nopad._onnx.views import Size, View, make_nchw_axes, merge_factors

# Each (height, width) is a multiple of all common strides. Distinct values identify their axes.
_EXAMPLE_SIZES = ((512, 768), (640, 896))


def import_network(file: OnnxFile) -> tuple[Json, Graph, dict[str, Tensor]]:
    """Return the config, the graph and the weights. A dynamic file is lowered at two sizes."""
    channels, size, _ = parse_input_shape(file)
    layouts, graph, weights = _lower_outputs(file, _EXAMPLE_SIZES[0])
    if not all(size):
        other_layouts, other_graph, _ = _lower_outputs(file, _EXAMPLE_SIZES[1])
        for node, other in zip(graph.nodes, other_graph.nodes, strict=False):
            if node != other:
                raise ValueError(f"the lowering of node {node.module!r} depends on the image size")
        if (layouts, graph) != (other_layouts, other_graph):
            raise ValueError("the axes of the outputs depend on the image size")
    return {"channels": channels, "size": size, "outputs": layouts}, graph, weights


def _lower_outputs(file: OnnxFile, size: Size) -> tuple[list[Json], Graph, dict[str, Tensor]]:
    interpreter = Interpreter(file, size)
    outputs = list(zip(file.outputs, interpreter.lower(file.outputs), strict=True))
    nodes = [(name, interpreter.graph.materialize(view)) for name, view in outputs]
    layouts = [_describe_layout(name, view) for name, view in outputs]
    return layouts, *interpreter.graph.extract_subgraph(nodes)


def _describe_layout(name: str, view: View) -> Json:
    """Return the dims of [*channel factors, H, W] that make up each axis of the output `view`."""
    channel_factors = [x.length for axis in view.axes for x in axis if x.type == "channel"] or [1]
    height_axis, width_axis = make_nchw_axes(1, 1, view.size)[2:]
    y_dim, x_dim = len(channel_factors), len(channel_factors) + 1
    spatial_dims = {
        merge_factors(height_axis + width_axis): [y_dim, x_dim],
        height_axis: [y_dim],
        width_axis: [x_dim],
    }
    channel_dims = iter(range(len(channel_factors)))
    axes: list[list[int]] = [[] for _ in view.axes]
    for dims, axis in zip(axes, view.axes, strict=True):
        for factor in (factor for factor in axis if factor.type != "batch"):
            if factor.type == "pixel" and (factor,) not in spatial_dims:
                raise ValueError(f"output {name!r} splits the height or the width over two axes")
            dims += [next(channel_dims)] if factor.type == "channel" else spatial_dims[factor,]
    if not axes:
        raise ValueError(f"output {name!r} must have at least one axis")
    axes[-1] += sorted(set(range(x_dim + 1)).difference(*axes))  # These dims have length 1.
    return {"factors": channel_factors, "axes": axes}
