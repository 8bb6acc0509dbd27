"""Lowers batch, instance and group norm to nopad's kernels: torch's lose accuracy in NHWC.

The node attribute `uses_input` means "normalize with the input's statistics, not the running ones".
"""

import torch.nn.functional as F
from torch import Tensor

from nopad._batches.lowering import NodeBuilder, NodeOutput, Operand, apply_to_values, lowers


@lowers(F.batch_norm, fallback=apply_to_values)
def _lower_batch_norm(
    builder: NodeBuilder,
    input: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> NodeOutput:
    inputs = (input, weight, bias, running_mean, running_var)
    return builder.add("batch_norm", *inputs, uses_input=bool(training), momentum=momentum, eps=eps)


@lowers(F.instance_norm)
def _lower_instance_norm(
    builder: NodeBuilder,
    input: Operand,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> NodeOutput:
    inputs = (input, weight, bias, running_mean, running_var)
    return builder.add(
        "instance_norm", *inputs, uses_input=bool(use_input_stats), momentum=momentum, eps=eps
    )


@lowers(F.group_norm)
def _lower_group_norm(
    builder: NodeBuilder,
    input: Operand,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> NodeOutput:
    return builder.add("group_norm", input, weight, bias, num_groups=num_groups, eps=eps)
