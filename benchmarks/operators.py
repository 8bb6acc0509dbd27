"""The ROI operators and NMS, compared with torchvision and ONNX Runtime. Allocation is timed."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import Tensor

from harness import (
    Run,
    benchmark_interleaved,
    make_onnx_session,
    make_parser,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad import BoxBatch, ImageBatch, ops
from operator_inputs import FEATURE_SIZE, STRIDE, make_nms_inputs, make_random_boxes


def report_case(
    args: argparse.Namespace,
    title: str,
    run_nopad: Run,
    run_torchvision: Run,
    onnx: Run | None = None,
    exact: Run | None = None,
) -> None:
    """Print a table row, after checking nopad against `exact` if given, or else the baselines."""
    baselines = {"torchvision": run_torchvision}
    if onnx:
        baselines["onnx"] = onnx
    # On CUDA torchvision fuses multiply-adds, which moves far samples by 3e-5 pixels.
    tolerance = 1e-3 if args.device.type == "cuda" else 1e-4
    references = [exact] if exact else list(baselines.values())
    for reference in references:
        torch.testing.assert_close(run_nopad(), reference(), rtol=0, atol=tolerance)
    timings = benchmark_interleaved({"nopad": run_nopad, **baselines}, args.rounds)
    cells = [title, timings["nopad"].format()]
    for name in ("torchvision", "onnx"):
        timing = timings.get(name)
        cells += [timing.format(), timing.format_ratio(timings["nopad"])] if timing else ["", ""]
    print_row(*cells)


def make_onnx_roi_align(
    features: Tensor, boxes: Tensor, size: int, ratio: int, thread_count: int
) -> Run:
    from onnx import parser

    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 16]>
        align (float[N, C, H, W] features, float[K, 4] boxes, int64[K] images)
              => (float[K, C, h, w] y) {{
          y = RoiAlign<output_height = {size}, output_width = {size},
                       sampling_ratio = {max(ratio, 0)}, spatial_scale = {1 / STRIDE},
                       coordinate_transformation_mode = "output_half_pixel">
                      (features, boxes, images)
        }}""")
    session = make_onnx_session(model.SerializeToString(), thread_count)
    images = torch.zeros(len(boxes), dtype=torch.int64)
    inputs = {"features": features.numpy(), "boxes": boxes.numpy(), "images": images.numpy()}
    return lambda: torch.from_numpy(session.run(None, inputs)[0])


def make_backward_run(output: Tensor, inputs: list[Tensor], grad_output: Tensor) -> Run:
    gradient = torch.empty_like(output).copy_(grad_output)  # with the output's memory format
    return lambda: torch.autograd.grad(output, inputs, gradient, retain_graph=True)


def make_ragged_leaf(features: Tensor) -> tuple[Tensor, ImageBatch]:
    """Return a channels-last leaf tensor, and an ImageBatch that views it."""
    leaf = features.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    count, _, height, width = features.shape
    return leaf, ImageBatch(leaf.permute(0, 2, 3, 1).flatten(0, 2), [(height, width)] * count)


def report_single_level(args: argparse.Namespace) -> None:
    boxes = make_random_boxes(1000).to(args.device)
    for title, name, channels, size, *ratio in (
        ("roi_align 7x7, 2 samples", "roi_align", 256, 7, 2),
        ("roi_align 7x7, adaptive", "roi_align", 256, 7, -1),
        ("roi_align 14x14, 2 samples", "roi_align", 256, 14, 2),
        ("roi_pool 7x7", "roi_pool", 256, 7),
        ("ps_roi_align 7x7, 2 samples", "ps_roi_align", 490, 7, 2),
        ("ps_roi_pool 7x7", "ps_roi_pool", 490, 7),
    ):
        features = torch.randn(1, channels, *FEATURE_SIZE, device=args.device)
        arguments = ([boxes], size, 1 / STRIDE, *ratio)
        leaf, batch = make_ragged_leaf(features)
        run_nopad, run_torchvision = getattr(ops, name), getattr(torchvision.ops, name)
        has_onnx = name == "roi_align" and features.is_cpu
        onnx = (
            make_onnx_roi_align(features, boxes, size, ratio[0], args.threads) if has_onnx else None
        )
        reference = partial(run_torchvision, features, *arguments)
        report_case(args, title, partial(run_nopad, batch.detach(), *arguments), reference, onnx)
        if title != "roi_align 7x7, 2 samples":
            continue
        report_case(
            args,
            "the same on a dense NCHW tensor",
            partial(run_nopad, features, *arguments),
            reference,
            onnx,
        )
        expected = run_torchvision(features.requires_grad_(), *arguments)
        grad_output = torch.randn_like(expected)
        backward = make_backward_run(run_nopad(batch, *arguments), [leaf], grad_output)
        report_case(
            args,
            "its backward, ragged",
            backward,
            make_backward_run(expected, [features], grad_output),
        )


def report_pyramid(args: argparse.Namespace) -> None:
    height, width = FEATURE_SIZE
    shapes = [(8, 256, height >> level, width >> level) for level in range(4)]
    features = [torch.randn(shape, device=args.device, requires_grad=True) for shape in shapes]
    leaves, batches = zip(*map(make_ragged_leaf, features), strict=True)
    boxes = [make_random_boxes(512, max_size=512).to(args.device) for _ in range(8)]
    sizes, names = [(height * STRIDE, width * STRIDE)] * 8, list("0123")
    run_nopad = partial(
        ops.MultiScaleRoIAlign(names, 7, 2), dict(zip(names, batches, strict=True)), boxes, sizes
    )
    pooler = torchvision.ops.MultiScaleRoIAlign(names, 7, 2)
    run_torchvision = partial(pooler, dict(zip(names, features, strict=True)), boxes, sizes)
    with torch.no_grad():
        report_case(
            args, "multi-scale roi_align, 8 images of 512 boxes", run_nopad, run_torchvision
        )
    expected = run_torchvision()
    grad_output = torch.randn_like(expected)
    backward = make_backward_run(run_nopad(), list(leaves), grad_output)
    report_case(args, "its backward", backward, make_backward_run(expected, features, grad_output))


def apply_nms_per_image(nms: Callable[..., Tensor], images: list[list[Tensor]]) -> list[Tensor]:
    return [nms(*image, 0.5) + index * len(image[0]) for index, image in enumerate(images)]


def report_nms(args: argparse.Namespace) -> None:
    for count in (1000, 5000, 10000):
        scores = (torch.randperm(count) / count).to(args.device)
        arguments = (make_random_boxes(count).to(args.device), scores, 0.7)
        run_torchvision = partial(torchvision.ops.nms, *arguments)
        report_case(
            args, f"nms, {count:,} scattered boxes", partial(ops.nms, *arguments), run_torchvision
        )

    for count in (1000, 5000):
        images = [[x.to(args.device) for x in make_nms_inputs(count, 80)] for _ in range(8)]
        boxes = BoxBatch.from_list(image[0] for image in images)
        scores, classes = (torch.cat([image[column] for image in images]) for column in (1, 2))

        run_nopad = partial(ops.segmented_nms, boxes, scores, 0.5, idxs=classes)
        loop = partial(apply_nms_per_image, torchvision.ops.batched_nms, images)
        # batched_nms shifts each class's coordinates, which can move an IoU across the threshold.
        exact = partial(apply_nms_per_image, torchvision.ops.boxes._batched_nms_vanilla, images)
        report_case(
            args, f"NMS, 8 images of {count:,} boxes in 80 classes", run_nopad, loop, exact=exact
        )


if __name__ == "__main__":
    args = set_up_benchmark(make_parser(__doc__, repeat_count=7).parse_args())
    print_header("ms", "nopad", "torchvision", "speedup", "ONNX Runtime", "speedup")
    report_single_level(args)
    report_pyramid(args)
    report_nms(args)
