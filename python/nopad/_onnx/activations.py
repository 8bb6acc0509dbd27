"""Fuses a chain of pointwise nodes into one activation.

Exporters decompose an activation in many ways, so a chain is matched by its values at sample
points and not by its structure.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nopad._onnx.graph import ImportedGraph

_LARGE_X = torch.tensor([9.7, 21.3, 130.0, 1e4, 1e8, 3e38], dtype=torch.float64)
_SAMPLE_X = torch.cat([-_LARGE_X, torch.linspace(-8.03, 8.03, 160, dtype=torch.float64), _LARGE_X])
_ACTIVATIONS: list[tuple[str, dict[str, float | str]]] = [
    *((name, {}) for name in ("relu", "relu6", "hardsigmoid", "hardswish", "silu", "gelu", "mish")),
    ("gelu", {"approximate": "tanh"}),
]
_ACTIVATION_VALUES = torch.stack(
    [getattr(F, op)(_SAMPLE_X, **attributes) for op, attributes in _ACTIVATIONS]
)
_MAX_CHAIN_LENGTH = 12


class ActivationMatcher:
    def __init__(self, graph: ImportedGraph) -> None:
        self._graph = graph
        # If `node` is f(root) for an earlier node `root`, then _curves[node][root] = f(_SAMPLE_X).
        self._curves: dict[int, dict[int, Tensor]] = {}

    def add(self, op: str, *operands: int | float, **attributes: float | str) -> int:
        """Add a pointwise node. An int operand is a node index, and a float is a scalar."""
        inputs = {
            x: self._curves.get(x, {}) | {x: _SAMPLE_X} for x in operands if isinstance(x, int)
        }
        function, curves = getattr(F, op, None) or getattr(torch, op), {}
        for root in sorted(set.intersection(*map(set, inputs.values())))[-_MAX_CHAIN_LENGTH:]:
            args = (
                inputs[x][root] if isinstance(x, int) else _SAMPLE_X.new_tensor(x) for x in operands
            )
            curves[root] = function(*args, **attributes)
        for root, curve in curves.items():
            matches = torch.isclose(curve, _ACTIVATION_VALUES, rtol=1e-6, atol=1e-6).all(1).tolist()
            if any(matches):
                op, attributes = _ACTIVATIONS[matches.index(True)]
                operands = (root,)
                break
        nodes = (x if isinstance(x, int) else self._graph.add("number", value=x) for x in operands)
        node = self._graph.add(op, *nodes, **attributes)
        self._graph.budget.reserve(len(curves) * _SAMPLE_X.nbytes, "the node")
        self._curves[node] = curves
        return node
