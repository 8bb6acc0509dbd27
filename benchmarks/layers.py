"""The convolutions of Faster R-CNN ResNet-50 FPN and of mobile networks, compared with oneDNN.

The inputs are the reference batch's feature maps, which oneDNN processes one at a time. Both
allocate outputs and pack weights in every call. The error is measured on the first image.
MALLOC_MMAP_MAX_=0 with a large MALLOC_TRIM_THRESHOLD_ lets both reuse their memory, as a model
does. ATEN_CPU_CAPABILITY=avx2 with ONEDNN_MAX_CPU_ISA=AVX2 restricts both to AVX2.
"""

import argparse
import statistics
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from harness import (
    benchmark_interleaved,
    make_parser,
    matches_any,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad import ImageBatch
from operator_inputs import RESIZED_SIZES, compute_feature_size


@dataclass(frozen=True)
class Layer:
    in_channels: int
    out_channels: int
    kernel_size: int
    feature_stride: int  # 0 for the box head, whose rows are boxes
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    def __str__(self) -> str:
        location = f"map 1/{self.feature_stride}" if self.feature_stride else "4,000 boxes"
        settings = {"stride": self.stride, "groups": self.groups, "dilation": self.dilation}
        suffix = "".join(f" {name} {value}" for name, value in settings.items() if value > 1)
        channels = f"{self.in_channels} to {self.out_channels}"
        return f"{self.kernel_size}x{self.kernel_size}{suffix}, {channels}, {location}"

    def get_input_sizes(self) -> list[tuple[int, int]]:
        if not self.feature_stride:
            return [(1000, 1)] * 4
        return [compute_feature_size(size, self.feature_stride) for size in RESIZED_SIZES]


DENSE_3X3_LAYERS = [
    Layer(channels, channels, 3, stride)
    for channels, stride in ((256, 4), (256, 8), (64, 4), (128, 8), (256, 16), (512, 32))
]
GROUPED_OR_DILATED = [
    Layer(64, 64, 3, 2, stride=2, groups=64),
    Layer(72, 72, 3, 4, groups=72),
    Layer(672, 672, 5, 16, groups=672),
    Layer(96, 96, 7, 4, groups=96),
    Layer(256, 256, 3, 8, groups=32),
    Layer(512, 512, 3, 16, dilation=2),
]


def list_other_layers() -> list[Layer]:
    layers = [Layer(3, 64, 7, 1, 2), Layer(64, 64, 1, 4)]
    for width, stride in ((64, 4), (128, 8), (256, 16), (512, 32)):
        if width > 64:
            layers += [
                Layer(2 * width, width, 1, stride // 2),
                Layer(width, width, 3, stride // 2, 2),
                Layer(2 * width, 4 * width, 1, stride // 2, 2),
            ]
        layers += [Layer(width, 4 * width, 1, stride), Layer(4 * width, width, 1, stride)]
        layers.append(Layer(4 * width, 256, 1, stride))
    layers += [
        Layer(256, 256, 3, 32),
        Layer(256, 256, 3, 64),
        Layer(256, 3, 1, 4),
        Layer(256, 12, 1, 4),
    ]
    layers += [Layer(12544, 1024, 1, 0), *(Layer(1024, count, 1, 0) for count in (1024, 91, 364))]
    return list(dict.fromkeys(layers))


def report_layer(layer: Layer, args: argparse.Namespace) -> float:
    weight = torch.randn(
        layer.out_channels, layer.in_channels // layer.groups, layer.kernel_size, layer.kernel_size
    )
    weight = weight.contiguous(memory_format=torch.channels_last)
    padding = layer.kernel_size // 2 * layer.dilation
    conv_args = (
        torch.randn(layer.out_channels),
        layer.stride,
        padding,
        layer.dilation,
        layer.groups,
    )
    pixel_count = sum(height * width for height, width in layer.get_input_sizes())
    batch = ImageBatch(torch.randn(pixel_count, layer.in_channels), layer.get_input_sizes())
    images = [image.permute(1, 2, 0)[None].permute(0, 3, 1, 2) for image in batch]

    def run_nopad() -> ImageBatch:
        return F.conv2d(batch, weight, *conv_args)  # type: ignore[call-overload, no-any-return]

    expected = F.conv2d(images[0].double(), weight.double(), conv_args[0].double(), *conv_args[1:])[
        0
    ]
    error = (run_nopad()[0] - expected).abs().max() / expected.abs().max()
    runs = {"nopad": run_nopad, "oneDNN": lambda: [F.conv2d(x, weight, *conv_args) for x in images]}
    actual, baseline = benchmark_interleaved(runs, args.rounds).values()
    gflops = 2e-9 * len(run_nopad().values) * weight.numel() / actual.median
    print_row(
        str(layer),
        actual.format(),
        f"{gflops:.0f}",
        baseline.format(),
        baseline.format_ratio(actual),
        f"{error:.0e}",
    )
    return baseline.median / actual.median


if __name__ == "__main__":
    parser = make_parser(__doc__, repeat_count=5, filters=["--layers"])
    args = set_up_benchmark(parser.parse_args())
    print_header("layer", "nopad, ms", "GFLOP/s", "oneDNN, ms", "speedup", "error")
    speedups = {
        layer: report_layer(layer, args)
        for layer in (*DENSE_3X3_LAYERS, *GROUPED_OR_DILATED, *list_other_layers())
        if matches_any(layer, args.layers)
    }
    if speedups.keys() >= set(DENSE_3X3_LAYERS):
        mean = statistics.geometric_mean(speedups[layer] for layer in DENSE_3X3_LAYERS)
        print(f"\nGeometric mean of the first six: {mean:.2f}x.")
    print(f"Minimum speedup: {min(speedups.values()):.2f}x.")
