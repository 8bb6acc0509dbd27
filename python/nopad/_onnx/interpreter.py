"""Walks an ONNX graph at one input shape, and constant-folds each node or lowers it to nopad's."""

from collections.abc import Iterable, Mapping, Sequence

import onnx

# Importing these modules registers their lowerings.
from nopad._onnx import matmul, pointwise, reductions, resize, shape_ops, spatial  # noqa: F401
from nopad._onnx.activations import ActivationMatcher
from nopad._onnx.constants import FOLDABLE_OPS, Constant, ConstantFolder
from nopad._onnx.graph import ImportedGraph, NodeError
from nopad._onnx.loader import MAX_IMAGE_SIZE, OnnxFile, OnnxNode
from nopad._onnx.memory_budget import MemoryBudget
from nopad._onnx.op_context import LOWERINGS, OpContext, Value
from nopad._onnx.views import Size, View

_MAX_INPUT_CHANNELS, _MAX_BATCH_SIZE = 1024, 1024
_LARGE_ARRAY_SIZE = 1 << 16  # In elements. A larger constant is freed after its last use.


def parse_input_shape(file: OnnxFile) -> tuple[int, Size, bool]:
    """Return the input's channel count, its size (0 where dynamic), and whether it is NHWC."""
    batch_size, *dims = file.input_shape
    # A shape such as [1, 64, 32, 3] may be NCHW or NHWC. If a Conv reads it directly, it is NCHW.
    feeds_conv = any(node.op == "Conv" and file.input in node.inputs[:1] for node in file.nodes)
    is_nhwc = 0 < dims[2] <= 4 and not 0 < dims[0] <= 4 and not feeds_conv
    channels, height, width = (dims[2], *dims[:2]) if is_nhwc else dims
    is_too_large = max(height, width) > MAX_IMAGE_SIZE or batch_size > _MAX_BATCH_SIZE
    if is_too_large or not 0 < channels <= _MAX_INPUT_CHANNELS:
        raise ValueError(
            f"the input must have 1 to {_MAX_INPUT_CHANNELS} channels, a size of at most "
            f"{MAX_IMAGE_SIZE} and at most {_MAX_BATCH_SIZE} images, got shape {file.input_shape}"
        )
    return channels, (height, width), is_nhwc


def _count_bytes(value: Value) -> int:
    if isinstance(value, Constant):
        return value.array.nbytes + (0 if value.origins is None else value.origins.nbytes)
    return value.channels.nbytes if isinstance(value, View) else 0


class Interpreter:
    def __init__(self, file: OnnxFile, example_size: Size) -> None:
        """`example_size` supplies the height and the width where the file's are dynamic."""
        self.channel_count, declared_size, is_nhwc = parse_input_shape(file)
        self.file, self.dynamic_dims = file, {dim for dim in (0, 1) if not declared_size[dim]}
        self.size = (declared_size[0] or example_size[0], declared_size[1] or example_size[1])
        batch_size, budget = file.input_shape[0] or 1, MemoryBudget(file.byte_count)
        self.graph = ImportedGraph(
            batch_size, self.channel_count, self.size, self.dynamic_dims, budget
        )
        self._activations = ActivationMatcher(self.graph)
        images = self.graph.input.transpose([0, 2, 3, 1]) if is_nhwc else self.graph.input
        self.values: dict[str, Value] = {name: Constant(x) for name, x in file.initializers.items()}
        self.values[file.input] = images

    def lower(self, names: list[str]) -> list[View]:
        """Lower the nodes that the values `names` depend on, and return those values."""
        self.values, views = self.run(names), []
        for name in names:
            if not isinstance(view := self.values[name], View):
                raise ValueError(
                    f"value {name!r} must be a feature map, got a {type(view).__name__}"
                )
            views.append(view)
        return views

    def run(self, names: Iterable[str], overrides: Mapping[str, Constant] = {}) -> dict[str, Value]:
        """Compute the values `names`, with `overrides` as inputs, and return all known values."""
        requested, values, budget = set(names), self.values | dict(overrides), self.graph.budget
        if overrides:  # These values are temporary, so they use a separate memory budget.
            budget = MemoryBudget(self.file.byte_count + sum(map(_count_bytes, overrides.values())))
        constant_folder = ConstantFolder(self.file.opset, budget)
        nodes = self.file.find_required_nodes(requested, values)
        last_consumers = {name: node for node in nodes for name in node.inputs if name}
        for node in nodes:
            try:
                outputs = self._run_node(node, values, constant_folder)
                budget.reserve(sum(map(_count_bytes, outputs.values())), "the output")
            except NodeError:
                raise
            except Exception as error:  # On a corrupt file, onnx and NumPy raise many error types.
                reason = str(error).strip().partition("\n")[0] or "malformed arguments"
                raise NodeError(f"nopad cannot run {node}: {reason}") from error
            values.update(outputs)
            for name in set(node.inputs) - requested:
                value, is_dead = values.get(name), overrides and last_consumers.get(name) is node
                if is_dead and isinstance(value, Constant) and value.array.size > _LARGE_ARRAY_SIZE:
                    budget.release(_count_bytes(values.pop(name)))
        self._check_computed(requested, values)
        return values

    def _check_computed(self, names: Iterable[str], values: Mapping[str, Value]) -> None:
        for name in names:
            if name not in values and name in self.file.producers:
                raise ValueError(f"output {name!r} of {self.file.producers[name]} is not supported")
            if name not in values:
                raise ValueError(f"no node produces the value {name!r}")

    def _run_node(
        self, node: OnnxNode, values: Mapping[str, Value], constant_folder: ConstantFolder
    ) -> dict[str, Value]:
        self._check_computed(filter(None, node.inputs), values)
        inputs = [values[name] if name else None for name in node.inputs]
        constants = [value for value in inputs if value is None or isinstance(value, Constant)]
        is_foldable = len(constants) == len(inputs) and node.op in FOLDABLE_OPS
        if not is_foldable and node.op not in LOWERINGS:
            raise ValueError("the operator is not supported")
        checker_context = onnx.checker.C.CheckerContext()
        checker_context.ir_version = onnx.IR_VERSION
        checker_context.opset_imports = {"": self.file.opset}
        onnx.checker.check_node(node.proto, checker_context)
        self.graph.source = node
        outputs = (
            constant_folder.fold(node, constants) if is_foldable else self._lower_node(node, inputs)
        )
        for index, name in enumerate(node.outputs):
            if name and index >= len(outputs):
                raise ValueError(f"output {index} ({name!r}) is not supported")
        pairs = zip(node.outputs, outputs, strict=False)
        return {name: value for name, value in pairs if name and value is not None}

    def _lower_node(self, node: OnnxNode, inputs: list[Value | None]) -> Sequence[Value | None]:
        is_static = not self.dynamic_dims
        ctx = OpContext(node, inputs, self.graph, self._activations, self.file.opset, is_static)
        outputs = LOWERINGS[node.op](ctx)
        ctx.check_all_read()
        return [outputs] if isinstance(outputs, Value) else outputs
