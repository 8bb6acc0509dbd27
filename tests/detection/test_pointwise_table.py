"""Compare each entry of the pointwise operator table, traced and run as a graph, with torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nopad import _C, ImageBatch
from nopad._tracing.runner import GraphRunner

# Non-default keyword arguments. Any attribute that is not listed is set to 0.7.
ATTRIBUTE_VALUES = {"min": 0.3, "max": 0.9, "min_val": -0.3, "max_val": 0.4, "approximate": "tanh"}


class PointwiseModule(nn.Module):
    def __init__(self, signature):
        super().__init__()
        self.function = getattr(F, signature.name, None) or getattr(torch, signature.name)
        self.attributes = {
            name: ATTRIBUTE_VALUES.get(name, 0.7) for name in signature.attribute_names
        }
        self.other_operands = nn.ParameterList(
            torch.rand(5, 1, 1) + 0.5 for _ in range(signature.operand_count - 1)
        )

    def forward(self, features):
        return self.function(features, *self.other_operands, **self.attributes)


@pytest.mark.parametrize(
    "signature", _C.get_pointwise_signatures(), ids=lambda signature: signature.name
)
def test_pointwise_operator_values_and_gradients_match_torch(device, signature):
    module = PointwiseModule(signature).to(device)
    min_value = 0.1 if signature.name in ("log", "pow", "rsqrt", "sqrt") else -8
    images = [
        torch.empty(5, *size).uniform_(min_value, 8).to(device).requires_grad_()
        for size in ((70, 90), (3, 1))
    ]
    batch = ImageBatch.from_list(images)
    graph = GraphRunner().get_graph("module", module, batch)
    expected = ImageBatch.from_list(module(image[None])[0] for image in images).values
    with torch.no_grad():
        torch.testing.assert_close(graph(batch).values, expected)
    actual = graph(batch).values
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), images), torch.autograd.grad(expected.sum(), images)
    )
