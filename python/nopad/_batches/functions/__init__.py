"""The torch functions that `ImageBatch` implements. Importing a module registers its handlers."""

from nopad._batches.functions import channels, layers, norms, pointwise, reductions  # noqa: F401
from nopad._batches.functions.graph_ops import call_token_op, to_channels_first, to_channels_last
from nopad._batches.functions.layers import IntOrPair, pad_same, to_pair

__all__ = [
    "IntOrPair",
    "call_token_op",
    "pad_same",
    "to_channels_first",
    "to_channels_last",
    "to_pair",
]
