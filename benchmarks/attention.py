"""Attention compared with torch's, and deformable attention with transformers', in float32.

The baselines process one image at a time without padding or masks, which is their fastest mode.
"""

import argparse
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness import (
    Run,
    benchmark_interleaved,
    make_parser,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad import TokenBatch, ops
from operator_inputs import RESIZED_SIZES, compute_feature_size

HEADS, POINTS = 8, 4


def compute_level_sizes(size: tuple[int, int], strides: Sequence[int]) -> list[tuple[int, int]]:
    return [compute_feature_size(size, stride) for stride in strides]


def report_case(
    name: str,
    run_nopad: Run,
    run_baseline: Run,
    batches: Any,
    per_image: Any,
    args: argparse.Namespace,
) -> None:
    with torch.no_grad():
        torch.testing.assert_close(run_nopad()[0], torch.cat(run_baseline()), atol=2e-4, rtol=0)

    def run_with_backward(run: Run, leaves: list[Tensor]) -> None:
        outputs = run()
        torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])

    forward: dict[str, Any] = {
        "nopad": torch.no_grad()(run_nopad),
        "baseline": torch.no_grad()(run_baseline),
    }
    forward_backward = {
        "nopad": lambda: run_with_backward(run_nopad, [batch.values for batch in batches]),
        "baseline": lambda: run_with_backward(run_baseline, list(chain(*per_image))),
    }
    cells = []
    for timings in (
        benchmark_interleaved(forward, args.rounds),
        benchmark_interleaved(forward_backward, args.rounds),
    ):
        cells += [
            *(timing.format() for timing in timings.values()),
            timings["baseline"].format_ratio(timings["nopad"]),
        ]
    print_row(name, *cells)


def make_leaf_inputs(
    per_image: list[Tensor], device: torch.device
) -> tuple[TokenBatch, list[Tensor]]:
    batch = TokenBatch.from_list(per_image).to(device)
    batch.values.requires_grad_()
    return batch, [tensor.to(device).requires_grad_() for tensor in per_image]


def time_attention(
    name: str,
    queries: list[int],
    keys: list[int],
    heads: int,
    head_dim: int,
    args: argparse.Namespace,
) -> None:
    inputs = [
        [torch.randn(count, heads * head_dim) for count in counts]
        for counts in (queries, keys, keys)
    ]
    batches, per_image = zip(
        *(make_leaf_inputs(tensors, args.device) for tensors in inputs), strict=True
    )

    def run_baseline() -> list[Tensor]:
        by_head = (
            [tensor.view(1, -1, heads, head_dim).transpose(1, 2) for tensor in image]
            for image in zip(*per_image, strict=True)
        )
        return [
            F.scaled_dot_product_attention(*qkv).transpose(1, 2).reshape(-1, heads * head_dim)
            for qkv in by_head
        ]

    report_case(
        name,
        lambda: [ops.attention(batches[0], batches[1], batches[2], heads).values],
        run_baseline,
        batches,
        per_image,
        args,
    )


def time_deformable(
    name: str,
    levels: list[list[tuple[int, int]]],
    query_count: int | None,
    args: argparse.Namespace,
) -> None:
    """Time deformable attention. If `query_count` is None, every token is a query."""
    from transformers.models.deformable_detr.modeling_deformable_detr import (
        MultiScaleDeformableAttention,
    )

    inputs: list[list[Tensor]] = [[], [], []]
    for sizes in levels:
        grids = (
            torch.cartesian_prod((torch.arange(h) + 0.5) / h, (torch.arange(w) + 0.5) / w)
            for h, w in sizes
        )
        reference_points = (
            torch.rand(query_count, 2) if query_count else torch.cat(list(grids)).flip(1)
        )
        offsets = (
            2
            * torch.randn(len(reference_points), HEADS, len(sizes), POINTS, 2)
            / torch.tensor(sizes).flip(1)[:, None]
        )
        inputs[0].append(torch.randn(sum(map(prod, sizes)), 32 * HEADS))
        inputs[1].append(reference_points[:, None, None, None] + offsets)
        inputs[2].append(torch.rand(offsets.shape[:-1]) / POINTS / len(sizes))
    batches, per_image = zip(
        *(make_leaf_inputs(tensors, args.device) for tensors in inputs), strict=True
    )
    baseline = MultiScaleDeformableAttention()

    def run_baseline() -> list[Tensor]:
        return [
            baseline(
                value.view(1, -1, HEADS, 32), None, sizes, None, locations[None], weights[None], 64
            )[0]
            for sizes, value, locations, weights in zip(levels, *per_image, strict=True)
        ]

    report_case(
        name,
        lambda: [ops.deformable_attention(batches[0], levels, *batches[1:]).values],
        run_baseline,
        batches,
        per_image,
        args,
    )


def main() -> None:
    args = set_up_benchmark(make_parser(__doc__, repeat_count=5).parse_args())
    print_header(
        "",
        "forward: nopad, ms",
        "baseline, ms",
        "speedup",
        "with backward: nopad, ms",
        "baseline, ms",
        "speedup",
    )
    token_counts = [prod(compute_level_sizes(size, [32])[0]) for size in RESIZED_SIZES]
    time_attention("DETR's encoder", token_counts, token_counts, HEADS, 32, args)
    time_attention("DETR's 100 queries on its memory", [100] * 4, token_counts, HEADS, 32, args)
    time_attention("RT-DETR's 300 queries", [300] * 4, [300] * 4, HEADS, 32, args)
    time_attention("DINOv2 small, 1,370 tokens", [1370] * 2, [1370] * 2, 6, 64, args)
    time_deformable(
        "Deformable DETR's encoder",
        [compute_level_sizes(size, [8, 16, 32, 64]) for size in RESIZED_SIZES[:2]],
        None,
        args,
    )
    time_deformable(
        "RT-DETR's decoder", [compute_level_sizes((640, 640), [8, 16, 32])] * 4, 300, args
    )


if __name__ == "__main__":
    main()
