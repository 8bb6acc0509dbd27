"""Check the limits on untrusted model files, which docs/limits.md lists, and shape inference."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import nopad

FIXTURES = Path(__file__).parents[1] / "fixtures"
HUGE_INT = 2**40


def load_fixture_contents(name):
    """Return the parsed JSON metadata and the tensors of a fixture, for `build_detector`."""
    path = FIXTURES / name
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    contents = {key: json.loads(text) for key, text in metadata.items() if text[0] in "[{"}
    # "settings" are a module's attributes. Editing these dicts also edits contents["modules"].
    contents["settings"] = {module["name"]: module["settings"] for module in contents["modules"]}
    return contents | {"metadata": metadata, "tensors": safetensors.torch.load(path.read_bytes())}


def build_detector(contents):
    metadata = {
        key: json.dumps(contents[key]) if key in contents else text
        for key, text in contents["metadata"].items()
    }
    return nopad.Detector(safetensors.torch.save(contents["tensors"], metadata))


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [  # Each key path names a stored value. docs/model-format.md describes the keys.
        ("config/transform/min_sizes", [8193], "min_sizes must be from 1 to 8192"),
        ("config/transform/fixed_size", [HUGE_INT, 1], "fixed_size must be from"),
        ("config/transform/size_divisible", 1025, "size_divisible must be from"),
        ("config/transform/max_size", 1e30, r"number 1e\+30 .* over the limit of 1e\+18"),
        ("config/transform/mean", [-1e300] * 3, r"number -1e\+300 .* over the limit"),
        ("config/rpn/inference/before_nms", HUGE_INT, "before_nms must be from"),
        ("config/rpn/inference/after_nms", 100_001, "after_nms must be from"),
        ("config/box/detections_per_image", HUGE_INT, "detections_per_image must be from"),
        ("config/box/sampling/per_image", HUGE_INT, "per_image must be from"),
        ("config/box/pooler/sampling_ratio", 65, "sampling_ratio must be from"),
        ("config/mask_pooler/output_size", [65, 65], "output_size must be from"),
        ("settings/backbone.body.stem.0/padding", [HUGE_INT, 1], "padding must be from 0 to 64"),
        ("settings/backbone.body.stem.0/dilation", [65, 1], "dilation must be from 1 to 64"),
        (
            "settings/backbone.body.pool/kernel_size",
            [HUGE_INT, 1],
            "kernel_size must be from 1 to 64",
        ),
        ("settings/roi_heads.mask_predictor.conv5_mask/stride", [5, 5], "from 1 to 4, got 5"),
        (
            "settings/roi_heads.keypoint_predictor/up_scale",
            HUGE_INT,
            "up_scale must be from 1 to 4",
        ),
        ("tensors/rpn.head.cls_logits.weight", torch.zeros(8193, 4, 1, 1), "limit of 8192"),
        ("tensors/extra", torch.zeros([1] * 9), r"dimensions \(9\) is over the limit of 8"),
        ("modules", [{}] * 10_001, "over the limit of 10000"),
        ("skeleton", [[0, 2]], "index must be from 0 to 1"),
    ],
)
def test_detector_rejects_value_over_limit(key_path, value, message):
    contents = load_fixture_contents("version_1.safetensors")
    *parent_keys, key = key_path.split("/")
    parent = contents
    for parent_key in parent_keys:
        parent = parent[parent_key]
    parent[key] = value
    with pytest.raises(ValueError, match=message):
        build_detector(contents)


def test_detector_rejects_resized_image_over_pixel_limit():
    contents = load_fixture_contents("version_1.safetensors")
    contents["config"]["transform"] |= {"min_sizes": [8192], "max_size": HUGE_INT}
    with pytest.raises(ValueError, match="limit"):
        build_detector(contents)([torch.zeros(3, 1, 2000)])


def make_graph_json(*nodes, output_count=1):
    """Return the JSON of a graph of (op, inputs, attributes) nodes. Node 0 is the input."""
    entries = [
        {"op": op, "inputs": inputs, "settings": attributes, "module": "layer"}
        for op, inputs, attributes in [("input", [], {"index": 0}), *nodes]
    ]
    return {"inference": {"nodes": entries, "outputs": [["0", len(nodes)]] * output_count}}


def build_detector_with_backbone(graph):
    contents = load_fixture_contents("version_2_dense.safetensors")
    contents["graphs"]["backbone"] = graph
    return build_detector(contents)


UPSAMPLE_2X = {"mode": "nearest", "scale_factor": [2, 2]}
GLOBAL_POOL_NODE = ("mean", [0], {"dim": [2, 3]})
FIRST_CHANNEL_NODE = ("narrow", [0], {"dim": 1, "start": 0, "length": 1})


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (make_graph_json(*[("relu", [0], {})] * 50_000), "number of nodes must be from 1 to 50000"),
        (make_graph_json(output_count=65), "number of outputs must be from 1 to 64"),
        (make_graph_json(("relu", [1], {})), "index of an earlier node must be from 0 to 0"),
        (make_graph_json(("aten::from_file", [0], {})), 'unknown operator "aten::from_file"'),
        (make_graph_json(("weight", [], {"key": "absent"})), 'no tensor "absent"'),
        (
            make_graph_json(("cat", [0] * 1025, {"dim": 1})),
            "number of inputs must be from 1 to 1024",
        ),
        (
            make_graph_json(*[("cat", [i] * 128, {"dim": 1}) for i in range(2)]),
            "channel count .* limit",
        ),
        (
            make_graph_json(*[("interpolate", [i], UPSAMPLE_2X) for i in range(3)]),
            "pixel count .* limit",
        ),
        (make_graph_json(("pad", [0], {"pad": [65, 0, 0, 0]})), "pad must be from -64 to 64"),
        (make_graph_json(("adaptive_avg_pool2d", [0], {"output_size": [8193, 1]})), "1 to 8192"),
        (make_graph_json(("adaptive_avg_pool2d", [0], {"output_size": [8192] * 2})), "the limit"),
        (
            make_graph_json(GLOBAL_POOL_NODE, ("reshape", [1], {"shape": [-1, 3, *[1] * 7]})),
            "rank must be",
        ),
        (
            make_graph_json(("attention", [0] * 3, {"heads": 1, "scale": 1})),
            r"limit of 2\^32 pairs",
        ),
        # "to_windows" partitions a feature map into attention windows, by size or by count.
        (make_graph_json(("to_windows", [0], {"window": [33, 1]})), "window must be from 1 to 32"),
        (make_graph_json(("to_windows", [0], {"count": 33})), "count must be from 0 to 32"),
        (
            make_graph_json(("sine_positions", [0], {"features": HUGE_INT, "temperature": 1})),
            "features",
        ),
        (make_graph_json(("dropout", [0], {"p": 0.5})), "must not use random numbers"),
    ],
)
def test_detector_rejects_graph_over_limit(graph, message):
    with pytest.raises(ValueError, match=message):
        build_detector_with_backbone(graph)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("attention", [0, 0, 0], {"heads": 2}), "query channels (3) must be divisible by heads"),
        (("attention", [0, 0, 0], {"heads": 0}), "heads must be positive, got 0"),
        (("attention", [0, 1, 0], {"heads": 1}), "key channels must be 3, got 1"),
        (("attention", [0, 2, 0], {"heads": 1}), "key must be ragged, got dense [1, 3, 1, 1]"),
        (("attention", [0, 0, 0], {}), 'missing attribute "heads"'),
        (("attention", [0, None, 0], {}), "input 1 is required"),
        (("conv2d", [0, 2], {}), "weight must be constant, got dense [1, 3, 1, 1]"),
        (("group_norm", [0, 2], {}), "weight must be constant [3], got dense [1, 3, 1, 1]"),
        (("layer_norm", [0], {"normalized_shape": [4]}), "normalized_shape must be [3], got [4]"),
        (("permute", [2], {"dims": [0, 1, 1, 2]}), "dims must be a permutation of 0 to 3"),
        (("reshape", [2], {"shape": [-1, 4]}), "cannot reshape dense [1, 3, 1, 1] to dense [1, 4]"),
    ],
)
def test_invalid_node_error_names_operator_argument_and_values(node, message):
    # Nodes 0 and 1 output ragged image batches with 3 and 1 channels. Node 2 is a dense tensor.
    with pytest.raises(ValueError, match=re.escape(f"layer ({node[0]}): {message}")):
        build_detector_with_backbone(make_graph_json(FIRST_CHANNEL_NODE, GLOBAL_POOL_NODE, node))


def test_detector_rejects_too_many_graphs():
    contents = load_fixture_contents("version_2_dense.safetensors")
    contents["graphs"] |= {str(index): make_graph_json() for index in range(15)}
    with pytest.raises(ValueError, match="number of graphs must be from 1 to 16"):
        build_detector(contents)
