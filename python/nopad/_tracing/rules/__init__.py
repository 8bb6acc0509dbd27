"""The tracing rules of the torch functions that have no lowering in `_batches.functions`.

A rule takes the tracer and then its function's arguments, and returns a node for each output. A
graph's feature maps are always NCHW, even where the module has permuted them.
"""

from nopad._tracing.rules import layers, pointwise, shape_ops  # noqa: F401
