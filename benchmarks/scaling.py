"""How the operators' time scales with ten times the work, and with degenerate boxes."""

import argparse
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from harness import (
    benchmark_interleaved,
    make_parser,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad import BoxBatch, ImageBatch, ops
from operator_inputs import FEATURE_SIZE, STRIDE, make_nms_inputs, make_random_boxes

OPERATOR_CHANNELS = {
    "roi_align": 256,
    "roi_align backward": 256,
    "roi_pool": 256,
    "ps_roi_align": 490,
    "ps_roi_pool": 490,
}


def make_roi_run(title: str, boxes: list[Tensor], device: torch.device) -> Callable[[], object]:
    values = torch.randn(math.prod(FEATURE_SIZE), OPERATOR_CHANNELS[title], device=device).repeat(
        len(boxes), 1
    )
    batch = ImageBatch(values.requires_grad_("backward" in title), [FEATURE_SIZE] * len(boxes))
    operator = getattr(ops, title.split()[0])
    forward = partial(operator, batch, BoxBatch.from_list(boxes).to(device), 7, 1 / STRIDE)
    if not values.requires_grad:
        return forward
    output = forward()
    return partial(torch.autograd.grad, output, values, output.detach(), retain_graph=True)


def make_nms_run(image_count: int, box_count: int, device: torch.device) -> Callable[[], object]:
    boxes, scores, classes = (x.to(device) for x in make_nms_inputs(box_count, 80))
    batch = BoxBatch.from_list([boxes] * image_count)
    idxs = classes.repeat(image_count)
    return partial(ops.segmented_nms, batch, scores.repeat(image_count), 0.5, idxs=idxs, limit=100)


def report_scaling(args: argparse.Namespace) -> None:
    print_header("", "base size, ms", "10x the boxes", "10x the images")
    for title in (*OPERATOR_CHANNELS, "NMS in 80 classes, top 100"):
        sizes = {"base": (1, 1000), "boxes": (1, 10000), "images": (10, 1000)}
        calls = {
            name: make_roi_run(
                title, [make_random_boxes(box_count) for _ in range(image_count)], args.device
            )
            if title in OPERATOR_CHANNELS
            else make_nms_run(8 * image_count, 5 * box_count, args.device)
            for name, (image_count, box_count) in sizes.items()
        }
        base, *scaled = benchmark_interleaved(calls, args.rounds).values()
        print_row(title, base.format(), *(timing.format_ratio(base) for timing in scaled))


def report_degenerate_boxes(args: argparse.Namespace) -> None:
    height, width = (length * STRIDE for length in FEATURE_SIZE)
    boxes = {
        "map-sized, ms": [0, 0, width, height],
        "NaN": [0, 0, math.nan, height],
        "infinite": [0, 0, math.inf, math.inf],
        "1e9 from the corner": [0, 0, 1e9, 1e9],
        "1e9 around the map": [-5e8, -5e8, 5e8, 5e8],
    }
    print_header("20 boxes", *boxes)
    for title in OPERATOR_CHANNELS:
        calls = {
            name: make_roi_run(title, [torch.tensor([box] * 20, dtype=torch.float32)], args.device)
            for name, box in boxes.items()
        }
        base, *degenerate = benchmark_interleaved(calls, args.rounds).values()
        print_row(title, base.format(), *(timing.format_ratio(base) for timing in degenerate))


if __name__ == "__main__":
    args = set_up_benchmark(make_parser(__doc__, repeat_count=7).parse_args())
    report_scaling(args)
    report_degenerate_boxes(args)
