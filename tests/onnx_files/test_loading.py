"""The importer's memory use, and its loading of external data."""

import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import nopad
from onnx_models import save_model

pytestmark = pytest.mark.cpu_only


@contextmanager
def assert_peak_memory_below(megabytes):
    """Check the peak of Python's and NumPy's allocations, which include the importer's."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


def make_node_chain(node_count, make_chain_node):
    names = ["x", *(f"value{index}" for index in range(1, node_count)), "y"]
    return [make_chain_node(*names[index : index + 2]) for index in range(node_count)]


@pytest.mark.parametrize("op", ["Mul", "PRelu"])
def test_per_channel_constant_is_not_expanded_over_pixels(op, tmp_path):
    factors = np.arange(64, dtype=np.float32).reshape(64, 1, 1)
    nodes = [make_node(op, ["x", "factors"], ["y"])]
    path = save_model(tmp_path, nodes, {"factors": factors}, (1, 64, "h", "w"))
    with assert_peak_memory_below(megabytes=20):
        network = nopad.Network(path)
    assert np.array_equal(network([-torch.ones(64, 1, 1)])[0][0][0], -factors)


@pytest.mark.parametrize(
    "make_chain_node",
    [
        lambda input_name, output_name: make_node(
            "Concat", [input_name] * 2, [output_name], axis=1
        ),
        lambda input_name, output_name: make_node(
            "Gather", [input_name, "indices"], [output_name], axis=1
        ),
    ],
    ids=["Concat", "Gather"],
)
def test_channel_limit_is_checked_before_allocation(make_chain_node, tmp_path):
    path = save_model(
        tmp_path, make_node_chain(23, make_chain_node), {"indices": np.zeros((2, 2), int)}
    )
    with (
        assert_peak_memory_below(megabytes=20),
        pytest.raises(ValueError, match="channels, over the limit"),
    ):
        nopad.Network(path)


def make_many_constants():
    nodes = [make_node("ConstantOfShape", ["shape"], [f"constant{index}"]) for index in range(12)]
    nodes.append(make_node("Sum", ["x", *(node.output[0] for node in nodes)], ["y"]))
    return nodes, {"shape": [8 << 20]}


def make_many_indices():
    true_tensor = onnx.numpy_helper.from_array(np.array([True]))
    nodes = [
        make_node("ConstantOfShape", ["shape"], ["mask"], value=true_tensor),
        make_node("NonZero", ["mask"], ["indices"]),
        make_node("Gather", ["x", "indices"], ["y"]),
    ]
    return nodes, {"shape": [16] * 6}


def make_convs_sharing_weight():
    nodes = make_node_chain(
        400,
        lambda input_name, output_name: make_node("Conv", [input_name, "weight"], [output_name]),
    )
    nodes[0].input[1] = "first"
    return nodes, {"first": np.ones((512, 1, 1, 1), "f"), "weight": np.ones((512, 512, 1, 1), "f")}


def make_wide_concat_chain():
    nodes = make_node_chain(
        1500,
        lambda input_name, output_name: make_node("Concat", [input_name], [output_name], axis=1),
    )
    nodes[0] = make_node("Gather", ["x", "indices"], nodes[0].output, axis=1)
    return nodes, {"indices": np.zeros(1 << 15, int)}


@pytest.mark.parametrize(
    "make_graph",
    [make_many_constants, make_many_indices, make_convs_sharing_weight, make_wide_concat_chain],
)
def test_memory_budget_rejects_small_file_with_large_arrays(make_graph, tmp_path):
    path = save_model(tmp_path, *make_graph())
    with (
        assert_peak_memory_below(megabytes=120),
        pytest.raises(ValueError, match=r"node .* over the limit"),
    ):
        nopad.Network(path)


def save_with_external_weight(directory, location="weights.data"):
    """Save a model that multiplies its input by 3."""
    nodes = [make_node("Mul", ["x", "factor"], ["y"])]
    model = onnx.load(path := save_model(directory, nodes, {"factor": np.float32([3])}))
    (factor,) = model.graph.initializer
    (directory / "weights.data").write_bytes(factor.raw_data)
    onnx.external_data_helper.set_external_data(factor, location)
    factor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def assert_multiplies_by_3(path):
    assert nopad.Network(path)([torch.ones(1, 1, 1)])[0][0].item() == 3


def replace_with_symlink(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.mark.parametrize("shared_blobs", [[], ["data"], ["model", "data"]])
def test_external_data_loads_from_hub_cache(shared_blobs, tmp_path):
    """Hugging Face snapshots symlink to per-repository blobs, which may link to shared blobs."""
    repository = tmp_path / "hub/models--owner--name"
    (snapshot := repository / "snapshots/0a1b/onnx").mkdir(parents=True)
    path = save_with_external_weight(snapshot)
    replace_with_symlink(path, repository / "blobs/model")
    replace_with_symlink(snapshot / "weights.data", repository / "blobs/data")
    for name in shared_blobs:
        replace_with_symlink(repository / "blobs" / name, tmp_path / "hub/blobs" / name[:2] / name)
    assert_multiplies_by_3(path)
    replace_with_symlink((snapshot / "weights.data").resolve(), tmp_path / "hub/token")
    with pytest.raises(ValueError, match=r"'weights\.data' is outside"):
        nopad.Network(path)


def test_external_data_loads_with_hard_link(tmp_path):
    path = save_with_external_weight(tmp_path)
    (tmp_path / "backup").hardlink_to(tmp_path / "weights.data")
    assert_multiplies_by_3(path)


def test_external_data_reads_only_tensor_bytes(tmp_path):
    path = save_with_external_weight(tmp_path)
    os.truncate(tmp_path / "weights.data", 100 << 20)
    with assert_peak_memory_below(megabytes=20):
        assert_multiplies_by_3(path)
    os.truncate(tmp_path / "weights.data", 3)
    with pytest.raises(ValueError, match=r"'weights\.data' is truncated"):
        nopad.Network(path)
