"""Tracing rules for pointwise functions, generated from the C++ operator registry's signatures."""

import math
from functools import partial
from typing import Any

from nopad import _C
from nopad._batches.functions.pointwise import ALIASES, REFLECTED
from nopad._batches.lowering import RULES, Operand
from nopad._batches.tensor_like import FeatureBatch
from nopad._tracing.tracer import Tracer, unwrap_tensor

_PYTHON_OPERATORS = {
    "add": ("__add__", "__radd__", "__iadd__"),
    "div": ("__truediv__", "__itruediv__"),
    "mul": ("__mul__", "__rmul__", "__imul__"),
    "neg": ("__neg__",),
    "pow": ("__pow__",),
    "sub": ("__sub__", "__isub__"),
}


def trace_operand(tracer: Tracer, value: Operand | float) -> int:
    """Return a node for `value`. A dense operand of a ragged call is reshaped to [N, C, 1, 1]."""
    if not isinstance(value, Operand):
        return tracer.add("number", value=float(value))  # A scalar constant.
    node, output = tracer.get_node(value, allow_expanded=True), tracer.meta_output
    if isinstance(value, FeatureBatch) or not isinstance(output, FeatureBatch) or value.dim() == 0:
        return node
    shape_4d = (1, 1, 1, *value.shape)[-4:]
    shape = (shape_4d[0], shape_4d[output.channel_axis], 1, 1)
    return node if value.shape == shape else tracer.reshape(node, shape)


def _trace_pointwise(
    signature: _C.PointwiseSignature, tracer: Tracer, *args: Any, **kwargs: Any
) -> int:
    keyword_operands = [kwargs.pop(key) for key in ("input", "other", "exponent") if key in kwargs]
    operands = (*args, *keyword_operands)[: signature.operand_count]
    if len(operands) < signature.operand_count:
        raise NotImplementedError(f"{signature.name}: expected {signature.operand_count} operands")
    names = [*signature.attribute_names, "inplace"]
    arguments = dict(zip(names, args[signature.operand_count :], strict=False)) | kwargs
    attributes = {}
    for name, value in arguments.items():
        if name == "inplace" or value is None:
            continue
        if name not in names or not isinstance(value, int | float | str):
            raise NotImplementedError(f"{signature.name}: unsupported value of the argument {name}")
        # JSON has no infinity. An infinite bound of clamp is equivalent to an omitted bound.
        if value not in (math.inf, -math.inf):
            attributes[name] = value
    # A graph does not materialize `expand`, so another operand must have the output's shape.
    tensors = [operand for operand in operands if isinstance(operand, Operand)]
    output_shape = unwrap_tensor(tracer.meta_output).shape
    if not any(
        unwrap_tensor(x).shape == output_shape and not tracer.is_expanded(x) for x in tensors
    ):
        for tensor in tensors:
            tracer.get_node(tensor)  # This raises if the tensor is expanded.
    inputs = [trace_operand(tracer, operand) for operand in operands]
    return tracer.add(signature.name, *inputs, **attributes)


for _signature in _C.get_pointwise_signatures():
    RULES[_signature.name] = partial(_trace_pointwise, _signature)
for _alias, _op in ALIASES.items():
    RULES[_alias] = RULES[_op]
for _op, _method_names in _PYTHON_OPERATORS.items():
    RULES.update(dict.fromkeys(_method_names, RULES[_op]))
for _alias, _op in REFLECTED.items():
    RULES[_alias] = lambda tracer, input, other, op=_op: RULES[op](tracer, other, input)
RULES["clamp_min"] = lambda tracer, input, min: RULES["clamp"](tracer, input, min)
