"""The error of fast precision and of bfloat16 on DETR ResNet-50, per layer and in AP.

The AP needs NOPAD_DATA to name a directory with coco/.
"""

import os
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nopad
from harness import (
    make_parser,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad import _C, ImageBatch
from nopad._data.labels import ReadOptions, read_labels
from nopad._evaluation.metrics import evaluate_detector
from nopad._utils.distributed import init_distributed
from transformer_detectors import DETR, load_detr
from workload import REFERENCE_BATCH, make_images


def compute_errors(layer: Any, features: Tensor) -> tuple[str, float, float]:
    """Return the layer's type, and its relative L2 errors in fast precision and in bfloat16."""
    if isinstance(layer, nn.Linear):
        weight, features = layer.weight[..., None, None], features.flatten(0, -2).T[None, ..., None]
        layer_type, conv_args = "Linear", ((1, 1), (0, 0), (1, 1), 1)
    else:
        weight, conv_args = (
            layer.weight,
            (layer.stride, layer.padding, layer.dilation, layer.groups),
        )
        layer_type = "{}x{}, stride {}".format(*layer.kernel_size, layer.stride[0])
    packed = _C.PackedConv(weight, None, *conv_args, _C.Precision.FAST)
    fast = packed(ImageBatch.from_list([features[0]]), None, "none", False)[0]
    bfloat16 = F.conv2d(features.bfloat16(), weight.bfloat16(), None, *conv_args)[0]
    exact = F.conv2d(features.double(), weight.double(), None, *conv_args)[0]
    fast_error, bfloat16_error = (
        float((actual - exact).norm() / exact.norm()) for actual in (fast, bfloat16)
    )
    return layer_type, fast_error, bfloat16_error


@torch.no_grad()
def collect_layer_errors(image: Tensor, **sizes: Any) -> list[tuple[str, float, float]]:
    """Return the errors of each layer on its activations for `image`, unless they are all zero."""
    model, processor = load_detr()
    errors = []

    def record_errors(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0].any():
            errors.append(compute_errors(layer, *inputs))

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_pre_hook(record_errors)
    model(**processor([(image * 255).round().byte()], return_tensors="pt", **sizes))
    return errors


def report_layer_errors() -> None:
    errors_by_type = defaultdict(list)
    for layer_type, *errors in collect_layer_errors(make_images(REFERENCE_BATCH)[0]):
        errors_by_type[layer_type].append(errors)
    print_header("Layers", "count", "fast, median", "bfloat16, median", "max ratio")
    for layer_type, rows in errors_by_type.items():
        medians = (f"{statistics.median(column):.1e}" for column in zip(*rows, strict=True))
        print_row(layer_type, str(len(rows)), *medians, f"{max(a / b for a, b in rows):.2f}")


def report_accuracy(directory: Path, names: list[str]) -> None:
    labels = read_labels(
        directory / "instances_val.json", directory / "images", ReadOptions(3, False, False)
    )
    print_header(f"{len(labels.images)} COCO images", "AP", "AP50")
    for name in names:
        options: Any = {"dtype": torch.bfloat16} if name == "bfloat16" else {"precision": name}
        with init_distributed(torch.device("cpu")) as ranks:
            scores = evaluate_detector(nopad.Detector(DETR, **options), labels, ranks).means
        print_row(name, f"{scores['AP']:.4f}", f"{scores['AP50']:.4f}")


def main() -> None:
    parser = make_parser(__doc__, repeat_count=1)
    names = ["exact", "fast", "bfloat16"]
    parser.add_argument("--scores", nargs="*", choices=names, default=names)
    args = set_up_benchmark(parser.parse_args())
    report_layer_errors()
    if args.scores and "NOPAD_DATA" in os.environ:
        report_accuracy(Path(os.environ["NOPAD_DATA"], "coco"), args.scores)


if __name__ == "__main__":
    main()
