"""Calls the graph operators that have no torch function. They are implemented only in C++."""

from typing import Any

from nopad._batches.dispatch import dispatch, implements
from nopad._batches.image_batch import ImageBatch
from nopad._batches.lowering import Operand, run_node
from nopad._batches.tensor_like import FeatureBatch


def call_graph_op(op: str, *inputs: Operand | None, **attributes: object) -> Operand:
    """Run the registered operator `op`, or add it to the graph while tracing."""
    output: Operand = dispatch(call_graph_op, op, *inputs, **attributes)
    return output


def call_token_op(op: str, *inputs: Operand | None, **attributes: object) -> Any:
    """Call `op` and return its output as tokens: NHWC, as linear layers and layer norms expect."""
    return to_channels_last(call_graph_op(op, *inputs, **attributes))


def to_channels_last(features: Operand) -> Any:
    return features.permute(0, 2, 3, 1)


def to_channels_first(tokens: FeatureBatch) -> ImageBatch:
    features: ImageBatch = tokens.permute(0, 3, 1, 2)
    return features


@implements(call_graph_op, accepts_permuted=True)
def _run_graph_op(op: str, *inputs: Operand | None, **attributes: object) -> Operand:
    return run_node(op, inputs, attributes, check_shapes=True)
