"""Random ONNX graphs: `Network` matches ONNX Runtime, or its error names the rejected node."""

import copy
import random
import re
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import nopad
from nopad._onnx.constants import FOLDABLE_OPS
from nopad._onnx.loader import MAX_OPSET, MIN_OPSET
from nopad._onnx.op_context import LOWERINGS
from random_onnx.builder import Builder, InvalidGraphError
from random_onnx.constants import add_foldable_node
from random_onnx.layers import NODE_BUILDERS

pytestmark = pytest.mark.cpu_only

OPSETS = range(MIN_OPSET, MAX_OPSET + 1)
SPATIAL_LENGTHS = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 20)
# A target is (operator under test, whether its inputs are constant). Seeds cycle through TARGETS.
# MANY_ATTRIBUTE_OPS get four extra entries each.
MANY_ATTRIBUTE_OPS = ("Resize", "Conv", "ConvTranspose", "MaxPool", "AveragePool", "Pad")
TARGETS = [(op, False) for op in (*NODE_BUILDERS, *MANY_ATTRIBUTE_OPS * 4)]
TARGETS += [(op, True) for op in sorted(FOLDABLE_OPS)]
UNSUPPORTED_ATTRIBUTES = {
    ("Constant", name) for name in ("sparse_value", "value_string", "value_strings")
}


def build_random_model(seed, target, round_index):
    """Return the model, and the shapes of the inputs to try.

    A round is one pass over TARGETS.
    The first two rounds have only the `target` operator with all its attributes, in the newest
    and the oldest opset. Later rounds combine `target` with other operators.
    """
    rng = random.Random(str(seed))
    batch_size, channels = rng.choice((1, 1, 1, 1, 2)), rng.choice((1, 1, 2, 3, 4, 6, 9))
    shapes = [[batch_size, channels, *rng.choices(SPATIAL_LENGTHS, k=2)] for _ in range(3)]
    shapes[0][3] = rng.choice((shapes[0][2], shapes[0][3], shapes[0][3]))
    dynamic_axes = rng.choice(((), (), (2, 3), (2, 3), (2, 3), (2,), (3,)))
    declared_shape = list(shapes[0])
    for axis in (2, 3):
        if axis in dynamic_axes:
            declared_shape[axis] = f"axis{axis}"
        else:
            for shape in shapes:
                shape[axis] = declared_shape[axis]
    if channels > 4 and 3 not in dynamic_axes and shapes[0][3] <= 4:
        raise InvalidGraphError  # The importer would take this input for NHWC.
    if batch_size == 1 and rng.random() < 0.3:
        declared_shape[0] = "batch"
    if round_index < 2:
        opsets = [opset for opset in OPSETS if onnx.defs.has(target[0], opset)] or OPSETS
        opset, other_op_count, attribute_probability = (opsets[-1], opsets[0])[round_index], 0, 1.0
    else:
        opset, other_op_count, attribute_probability = rng.choice(OPSETS), rng.randint(0, 4), 0.7
    builder = Builder(seed, opset, shapes[0], declared_shape, attribute_probability)
    op_sequence = rng.choices(TARGETS[: -len(FOLDABLE_OPS)], k=other_op_count)
    op_sequence.insert(len(op_sequence) if target[1] else rng.randint(0, len(op_sequence)), target)
    value_names = ["input"]
    for op, is_folded in op_sequence:
        value_names.append(
            (add_foldable_node if is_folded else NODE_BUILDERS[op])(builder, op, value_names[-1])
        )
        if not is_folded and not 0 < np.prod(builder.get_shape(value_names[-1])) <= 1 << 12:
            raise InvalidGraphError
    outputs = dict.fromkeys([value_names[-1], rng.choice(value_names[1:])])
    return builder.build_model(outputs), shapes if dynamic_axes else shapes[:1]


def generate_pooling_submodels(model):
    """For each pooling node, yield a copy of `model` that ends at that node."""
    for index, node in enumerate(model.graph.node):
        if node.op_type in ("MaxPool", "AveragePool"):
            graph = (truncated_model := copy.deepcopy(model)).graph
            del graph.node[index + 1 :], graph.output[1:]
            graph.output[0].name = node.output[0]
            yield truncated_model


def run_onnx_runtime(model, shapes):
    """Return the inputs on which ONNX Runtime succeeds, each with its outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    generator, inputs_and_outputs, sessions = np.random.default_rng(0), [], []
    for shape in shapes:
        batch = generator.standard_normal(shape, np.float32)
        try:
            sessions = sessions or [
                onnxruntime.InferenceSession(submodel.SerializeToString(), options)
                for submodel in (*generate_pooling_submodels(model), model)
            ]
            # ONNX Runtime can crash on the empty output of a pool on a small image.
            if not all(session.run(None, {"input": batch})[0].size for session in sessions[:-1]):
                continue
            outputs = sessions[-1].run(None, {"input": batch})
        except Exception:  # ONNX Runtime's exception types have no common base
            continue
        # A pool whose window contains only padding gives -FLT_MAX or NaN.
        if all(output.size and (abs(output) < 1e20).all() for output in outputs):
            inputs_and_outputs.append((torch.from_numpy(batch), outputs))
    return inputs_and_outputs


def sample_valid_case(seed):
    round_index, target_index = divmod(seed, len(TARGETS))
    for attempt in range(1000):
        try:
            model, shapes = build_random_model((seed, attempt), TARGETS[target_index], round_index)
        except InvalidGraphError:
            continue
        if inputs_and_outputs := run_onnx_runtime(model, shapes):
            return model, inputs_and_outputs
    raise RuntimeError(
        f"ONNX Runtime runs no graph of {TARGETS[target_index]} in round {round_index}"
    )


def assert_same_outputs(results, expected_outputs):
    """Compare nopad's `results[image][output]` with ONNX Runtime's batched `expected_outputs`."""
    for outputs, expected in zip(zip(*results, strict=True), expected_outputs, strict=True):
        tolerance = 2e-4 * max(abs(expected).max(), 1)
        if len(outputs) == 1:
            np.testing.assert_allclose(
                outputs[0].numpy(), expected, rtol=0, atol=tolerance, strict=True
            )
        else:  # The batch dimension may be any axis of the output.
            actual = torch.cat([output.flatten() for output in outputs]).sort().values
            np.testing.assert_allclose(actual, np.sort(expected, None), rtol=0, atol=tolerance)


def call_unless_rejected(function, *arguments, **options):
    """Return the result, or None if `function` raises a ValueError that names a node or value."""
    try:
        return function(*arguments, **options)
    except ValueError as error:
        if re.search(r"(node|value)\d+", str(error)):
            return None
        raise


def compare_if_supported(path, inputs_and_outputs):
    """Return whether the graph ran on any input. Raise an error if a result is wrong."""
    if not (network := call_unless_rejected(nopad.Network, path, threads=1)):
        return False
    accepted_results = []
    for batch, expected in inputs_and_outputs:
        if results := call_unless_rejected(network, batch):
            assert_same_outputs(results, expected)
            accepted_results += zip(batch, results, strict=True)
    if len(accepted_results) > 1:
        images, results = zip(*accepted_results, strict=True)
        torch.testing.assert_close(network(images), list(results), rtol=0, atol=0)
    return bool(accepted_results)


def list_live_operators(graph):
    """Yield each operator that an output needs, and whether it reads only constants."""
    live_values, non_constants = {output.name for output in graph.output}, {"input"}
    for node in reversed(graph.node):
        live_values.update(node.input if live_values.intersection(node.output) else ())
    for node in graph.node:
        is_folded = non_constants.isdisjoint(node.input)
        non_constants.update(() if is_folded else node.output)
        if live_values.intersection(node.output):
            yield node.op_type, is_folded


def list_attributes(op):
    schemas = (onnx.defs.get_schema(op, opset) for opset in OPSETS if onnx.defs.has(op, opset))
    return {(op, name) for schema in schemas for name in schema.attributes}


@pytest.mark.parametrize("model_count", [640, pytest.param(5000, marks=pytest.mark.sweep)])
def test_random_graph_matches_onnx_runtime_or_error_names_node(model_count, tmp_path):
    outcomes, failures = Counter(), []
    accepted_operators, accepted_opsets, tried_attributes = set(), set(), set()
    for seed in range(model_count):
        model, inputs_and_outputs = sample_valid_case(seed)
        onnx.save(model, path := tmp_path / "model.onnx")
        for node in model.graph.node:
            tried_attributes |= {(node.op_type, attribute.name) for attribute in node.attribute}
        try:
            outcome = "accepted" if compare_if_supported(path, inputs_and_outputs) else "rejected"
        except (AssertionError, ValueError, RuntimeError) as error:
            outcome = (
                "mismatch" if isinstance(error, AssertionError) else "error without a node name"
            )
            failures.append(f"seed {seed}: {onnx.printer.to_text(model.graph)}\n{error}")
        outcomes[outcome] += 1
        if outcome == "accepted":
            accepted_operators.update(list_live_operators(model.graph))
            accepted_opsets.add(model.opset_import[0].version)
    print(dict(outcomes))
    assert not failures, "\n".join(failures[:3])
    assert outcomes["accepted"] >= 2 / 3 * model_count
    assert accepted_operators >= {(op, False) for op in LOWERINGS} | {
        (op, True) for op in FOLDABLE_OPS
    }
    assert accepted_opsets == set(OPSETS)
    attributes = set().union(*map(list_attributes, [*LOWERINGS, *FOLDABLE_OPS]))
    assert attributes - tried_attributes == UNSUPPORTED_ATTRIBUTES


def test_constant_folding_accepts_all_attributes_except_sparse_and_string():
    """FOLDABLE_OPS must list them all, since exporters write attributes even at their defaults."""
    supported_attributes = {(op, name) for op, names in FOLDABLE_OPS.items() for name in names}
    assert (
        set().union(*map(list_attributes, FOLDABLE_OPS)) - supported_attributes
        == UNSUPPORTED_ATTRIBUTES
    )
