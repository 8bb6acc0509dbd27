"""The low-precision convolution kernels that this processor supports, and helpers to run them."""

import os
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from nopad import _C, ImageBatch


def detect_kernels():
    """Map each CPU feature that NOPAD_CPU_WITHOUT can disable ("" for none) to the ISA used."""
    capability = torch.backends.cpu.get_cpu_capability()
    cpu_flags = set(Path("/proc/cpuinfo").read_text().split())
    kernels = {}
    if capability == "AVX512":
        if "avx512_vnni" in cpu_flags:
            kernels["amx"] = "avx512_vnni"
        if "amx_bf16" in cpu_flags:
            kernels[""] = "amx"
    elif capability == "AVX2":
        kernels["vnni"] = "avx2"
        if "avx_vnni" in cpu_flags:
            kernels[""] = "avx_vnni"
    elif "asimddp" in cpu_flags:
        kernels["mmla"] = "neon"
        if {"bf16", "i8mm"} <= cpu_flags:
            kernels[""] = "mmla"
    else:
        kernels[""] = "float32"
    return kernels


KERNELS = detect_kernels()


def compute_relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def make_packed_conv(
    weight,
    disabled_feature=None,
    bias=None,
    stride=1,
    dilation=1,
    groups=1,
    precision=_C.Precision.FAST,
):
    """Return a callable PackedConv with a padding of `kernel_size // 2 * dilation`.

    `disabled_feature` is a key of KERNELS, or None for exact precision.
    """
    if disabled_feature is None:
        precision = _C.Precision.EXACT
    padding = weight.shape[2] // 2 * dilation
    pairs = [(value, value) for value in (stride, padding, dilation)]
    with mock.patch.dict(os.environ, NOPAD_CPU_WITHOUT=disabled_feature or ""):
        layer = _C.PackedConv(weight, bias, *pairs, groups, precision)

    def run_layer(batch, residual=None, activation="none", residual_after_activation=False):
        return layer(batch, residual, activation, residual_after_activation)

    return run_layer


def compute_reference_conv(batch, weight, stride=1, dilation=1, groups=1):
    """Return torch's float64 convolution of each image, padded as in `make_packed_conv`."""
    padding = weight.shape[2] // 2 * dilation
    return ImageBatch.from_list(
        F.conv2d(image.double(), weight.double(), None, stride, padding, dilation, groups)
        for image in batch
    )
