"""The registry of ONNX lowerings, and the context through which a lowering reads its node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nopad._onnx.activations import ActivationMatcher
from nopad._onnx.constants import Constant
from nopad._onnx.graph import ImportedGraph
from nopad._onnx.loader import Array, OnnxNode, check_attributes
from nopad._onnx.views import View


@dataclass(frozen=True, eq=False)
class AttentionScores:
    """A lazy `queries @ keys.T`, lowered to attention when it is multiplied by the values."""

    queries: View
    keys: View
    scale: float = 1
    has_keys_last: bool = True  # False if the last two axes are transposed.
    has_softmax: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        tokens = (self.queries.shape[-2], self.keys.shape[-2])
        return *self.queries.shape[:-2], *(tokens if self.has_keys_last else tokens[::-1])


@dataclass(frozen=True, eq=False)
class StridedSlice:
    """A lazy `start::2` slice of rows or columns. Slicing the other axis gives space-to-depth."""

    source: View
    axis: int
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.source.shape)
        shape[self.axis] = (shape[self.axis] - self.start + 1) // 2
        return tuple(shape)


Value = Constant | View | AttentionScores | StridedSlice


@dataclass
class OpContext:
    """Records which inputs and attributes a lowering reads, so that none is silently dropped."""

    node: OnnxNode
    _inputs: Sequence[Value | None]
    graph: ImportedGraph
    activations: ActivationMatcher
    opset: int
    is_static_export: bool  # Whether the file's input has a fixed height and width.
    _read_keys: set[int | str] = field(default_factory=set)  # Input indices and attribute names.

    def ignore(self, *keys: int | str) -> None:
        """Declare that these inputs and attributes have no effect on the outputs."""
        self._read_keys.update(keys)

    def check_all_read(self) -> None:
        check_attributes(self.node, self._read_keys)
        for index, value in enumerate(self._inputs):
            is_empty = value is None or 0 in value.shape
            if index not in self._read_keys and not is_empty:
                raise ValueError(f"input {index} ({self.node.inputs[index]!r}) is not supported")

    def get_input(self, index: int = 0) -> Value:
        self._read_keys.add(index)
        if index >= len(self._inputs) or (value := self._inputs[index]) is None:
            raise ValueError(f"input {index} is missing")
        return value

    def get_inputs(self) -> list[Value]:
        return [self.get_input(index) for index in range(len(self._inputs))]

    def get_view(self, index: int = 0) -> View:
        if not isinstance(value := self.get_input(index), View):
            raise ValueError(f"input {index} must be a feature map, got {type(value).__name__}")
        return value

    def materialize_nchw(self) -> int:
        """Return the graph node of input 0, which must be [N, C, H, W]."""
        self.get_view().check_nchw()
        return self.graph.materialize(self.get_view())

    def get_constant(self, index: int) -> Constant | None:
        """Return a constant input, or None if it is omitted or empty."""
        self._read_keys.add(index)
        value = self._inputs[index] if index < len(self._inputs) else None
        if value is not None and not isinstance(value, Constant):
            raise ValueError(f"input {index} must not depend on the pixel values")
        return value if value and value.array.size else None

    def get_array(self, index: int) -> Array:
        if (value := self.get_constant(index)) is None:
            raise ValueError(f"input {index} is missing")
        if not value.is_static:
            raise ValueError(f"input {index} must not depend on the image size")
        return value.array

    def add_weight(self, index: int) -> int | None:
        """Add a constant input to the graph, and return its node, or None if it is omitted."""
        return self.graph.add_weight(self.get_array(index)) if self.get_constant(index) else None

    def get_attr(self, name: str, default: object = None, *, input: int | None = None) -> Any:
        """Return attribute `name`, or the input at index `input` that newer opsets use instead."""
        if input is not None and self.get_constant(input):
            return self.get_array(input).tolist()
        self._read_keys.add(name)
        return self.node.attributes.get(name, default)

    def get_choice(self, name: str, *choices: object) -> Any:
        """Return an attribute that must be one of `choices`, the first of which is the default."""
        if (value := self.get_attr(name, choices[0])) not in choices:
            expected = " or ".join(map(repr, choices))
            raise ValueError(f"attribute {name} must be {expected}, got {value!r}")
        return value

    def require_attrs(self, **expected: object) -> None:
        """Check that each attribute is either absent or has its `expected` value."""
        for name, value in expected.items():
            self.get_choice(name, value)


# A lowering returns None for an output that the node may declare, but that no node may read.
Lowering = Callable[[OpContext], Value | Sequence[Value | None]]

LOWERINGS: dict[str, Lowering] = {}


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register
