"""Tracing rules, which add graph nodes, for conv1d, weight normalization and `call_graph_op`."""

from torch import Tensor

from nopad._batches.functions import IntOrPair, to_pair
from nopad._tracing.tracer import Tracer, register_rule

register_rule("call_graph_op")(Tracer.add)


@register_rule("conv1d")
def _trace_conv1d(
    tracer: Tracer,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
) -> int:
    """Record conv1d as a conv2d on an input of height 1."""
    if isinstance(padding, str):
        raise NotImplementedError(f"conv1d: a graph requires numeric padding, got {padding!r}")
    input_node, weight_node = (
        tracer.reshape(tracer.get_node(tensor), (*tensor.shape[:2], 1, tensor.shape[2]))
        for tensor in (input, weight)
    )
    attributes = {"padding": (0, to_pair(padding)[0]), "groups": groups}
    attributes |= {"stride": (1, to_pair(stride)[0]), "dilation": (1, to_pair(dilation)[0])}
    output = tracer.add("conv2d", input_node, weight_node, bias, **attributes)
    return tracer.reshape(output, tracer.meta_output.shape)


@register_rule("_weight_norm")
def _trace_weight_norm(tracer: Tracer, v: Tensor, g: Tensor, dim: int = 0) -> int:
    norm = tracer.add("norm", v, dim=[axis for axis in range(v.dim()) if axis != dim], p=2)
    return tracer.add("mul", v, tracer.add("div", g, norm))
