"""Tests that each graph pass yields the expected operators and preserves outputs and gradients."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nopad import ImageBatch
from nopad._tracing.runner import make_trainable_graph
from nopad._tracing.trace import make_meta_examples, trace_module

pytestmark = pytest.mark.cpu_only


class LayerCollection(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.randn(4, 1, 1))
        self.conv3x3, self.conv1x1 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.linear = nn.BatchNorm2d(4), nn.Linear(4, 4)
        self.conv_transpose = nn.ConvTranspose2d(4, 4, 2, 2)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.function(self, x)


def add_upsampled(layers, x):
    fine = layers.conv3x3(x)
    return fine + F.interpolate(F.max_pool2d(x, 2), fine.shape[2:])


def use_conv_output_twice(layers, x):
    output = layers.conv3x3(x)
    return output.relu() * output


# {pass name: (forward(module, input), operators as traced, operators after optimization)}
CASES = {
    "lower_linear": (
        lambda layers, x: layers.linear(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        "linear",
        "conv2d",
    ),
    "lower_conv_transpose": (
        lambda layers, x: layers.conv_transpose(x),
        "conv_transpose2d",
        "conv2d permute reshape permute reshape permute",
    ),
    "fold_batch_norm": (
        lambda layers, x: layers.norm(layers.conv3x3(x)),
        "conv2d batch_norm",
        "conv2d",
    ),
    "fold_constant": (
        lambda layers, x: layers.scale + layers.conv3x3(x) * layers.scale,
        "conv2d mul add",
        "conv2d",
    ),
    "fold_constant, after conv_transpose2d": (
        lambda layers, x: (layers.conv_transpose(x) + layers.scale).relu(),
        "conv_transpose2d add relu",
        "conv2d depth_to_space",
    ),
    "reparameterize_branches": (
        lambda layers, x: layers.conv1x1(x) + layers.conv3x3(x),
        "conv2d conv2d add",
        "conv2d",
    ),
    "fuse_conv_add": (lambda layers, x: x + layers.conv3x3(x), "conv2d add", "conv2d"),
    "fuse_conv_add, upsampled": (
        add_upsampled,
        "conv2d max_pool2d interpolate add",
        "max_pool2d conv2d",
    ),
    "fuse_conv_add, skipped with alpha": (
        lambda layers, x: torch.add(layers.conv3x3(x), x, alpha=2),
        "conv2d add",
        "conv2d add",
    ),
    "fuse_conv_add, after the activation": (
        lambda layers, x: x + F.silu(layers.conv3x3(x)),
        "conv2d silu add",
        "conv2d",
    ),
    "fuse_conv_add, between activations": (
        lambda layers, x: (layers.conv3x3(x).relu() + x).relu(),
        "conv2d relu add relu",
        "conv2d relu",
    ),
    "eliminate_split_concat": (
        lambda layers, x: torch.cat([*x.chunk(2, 1), layers.conv3x3(x)], 1),
        "narrow narrow conv2d cat",
        "conv2d cat",
    ),
    "eliminate_split_concat, skipped if reordered": (
        lambda layers, x: torch.cat(layers.conv3x3(x).chunk(2, 1)[::-1], 1),
        "conv2d narrow narrow cat",
        "conv2d narrow narrow cat",
    ),
    "fuse_activation": (
        lambda layers, x: F.silu(x + layers.conv3x3(x)),
        "conv2d add silu",
        "conv2d",
    ),
    "fuse_activation, skipped with two consumers": (
        use_conv_output_twice,
        "conv2d relu mul",
        "conv2d relu mul",
    ),
}


def list_input_dependent_ops(nodes):
    """Return the operators that depend on node 0, the input. Each node is (op, input indices)."""
    dependent_indices, ops = {0}, []
    for index, (op, inputs) in enumerate(nodes):
        if dependent_indices.intersection(inputs):
            dependent_indices.add(index)
            ops.append(op)
    return " ".join(ops)


def parse_program_nodes(program):
    lines = re.findall(r"= (\w+)\((.*)\)  #", str(program))
    return [(op, map(int, re.findall(r"%(\d+)", arguments))) for op, arguments in lines]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_pass_rewrites_graph_and_preserves_results(name, requires_grad):
    function, traced_ops, optimized_ops = CASES[name]
    module = LayerCollection(function).double().eval().requires_grad_(requires_grad)
    images = torch.randn(2, 4, 6, 8).double()
    module_input = images if name == "lower_conv_transpose" else ImageBatch.from_list(images)
    trace = trace_module("module", module, make_meta_examples(module_input, 2))
    traced_nodes = [(node.op, node.inputs) for node in trace.graph.nodes]
    assert list_input_dependent_ops(traced_nodes) == traced_ops
    assert list_input_dependent_ops(parse_program_nodes(trace.program)) == optimized_ops
    actual = torch.stack(list(make_trainable_graph(trace, images.device)(module_input)))
    expected = module(images)
    torch.testing.assert_close(actual, expected)
    if requires_grad:
        parameters = list(module.parameters())
        actual_grads, expected_grads = (
            torch.autograd.grad(output.sin().sum(), parameters, materialize_grads=True)
            for output in (actual, expected)
        )
        torch.testing.assert_close(actual_grads, expected_grads)
