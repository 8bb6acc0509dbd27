"""Tests the float32 rounding error of each ImageBatch function against a float64 reference."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nopad import ImageBatch
from nopad._batches.dispatch import HANDLERS
from nopad._batches.functions import pad_same
from nopad._tracing.adapters import install_adapters

CHANNELS = 16
SIZES = [(400, 533), (200, 301)]  # a typical ResNet stem output, and a smaller one


def to_channels_last(x):
    return x.permute(0, 2, 3, 1)


def to_channels_first(x):
    return x.permute(0, 3, 1, 2)


def get_channel_values(weight):
    """Return a [1, CHANNELS, 1, 1] slice of `weight`."""
    return weight[0, :, :1, :1][None]


def batch_norm(x, weight, training):
    statistics = (x.new_zeros(CHANNELS), x.new_ones(CHANNELS))
    return F.batch_norm(x, *statistics, weight[0, :, 0, 0], weight[1, :, 0, 0], training)


# Each case takes features `x` and a `weight` of shape [CHANNELS, CHANNELS, 3, 3]. Its key
# starts with the name of the function under test.
CASES = {
    "conv2d": lambda x, weight: F.conv2d(x, weight, weight[0, :, 0, 0], padding=1),
    "conv2d, 1x1": lambda x, weight: F.conv2d(x, weight[..., :1, :1], weight[0, :, 0, 0]),
    "conv2d, strided": lambda x, weight: F.conv2d(x, weight, weight[0, :, 0, 0], 2, 1),
    "conv2d, depthwise": lambda x, weight: F.conv2d(
        x, weight[:, :1], weight[0, :, 0, 0], 1, 1, 1, CHANNELS
    ),
    "conv2d, dilated": lambda x, weight: F.conv2d(x, weight, weight[0, :, 0, 0], 1, 2, 2),
    "conv2d, same": lambda x, weight: F.conv2d(x, weight, weight[0, :, 0, 0], padding="same"),
    "conv_transpose2d": lambda x, weight: F.conv_transpose2d(x, weight, weight[0, :, 0, 0]),
    "linear": lambda x, weight: to_channels_first(
        F.linear(to_channels_last(x), weight[:, :, 0, 0], weight[0, :, 0, 0])
    ),
    "max_pool2d": lambda x, weight: F.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x, weight: F.avg_pool2d(x, 3, 2, 1),
    "avg_pool2d, large kernel": lambda x, weight: F.avg_pool2d(x, 100),
    "adaptive_avg_pool2d": lambda x, weight: F.adaptive_avg_pool2d(x, 1),
    "adaptive_avg_pool2d, 2x3": lambda x, weight: F.adaptive_avg_pool2d(x, (2, 3)),
    "interpolate": lambda x, weight: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "interpolate, upsampling": lambda x, weight: F.interpolate(
        F.max_pool2d(x, 40), x.shape[2:], mode="bilinear"
    ),
    "pad": lambda x, weight: F.pad(x, (1, 2, 3, 0), "replicate"),
    "batch_norm": lambda x, weight: batch_norm(x, weight, training=True),
    "batch_norm, eval": lambda x, weight: batch_norm(x, weight, training=False),
    "group_norm": lambda x, weight: F.group_norm(x, 4, weight[0, :, 0, 0], weight[1, :, 0, 0]),
    "instance_norm": lambda x, weight: F.instance_norm(
        x, None, None, weight[0, :, 0, 0], weight[1, :, 0, 0]
    ),
    "layer_norm": lambda x, weight: to_channels_first(
        F.layer_norm(to_channels_last(x), [CHANNELS], *weight[:2, :, 0, 0])
    ),
    "rms_norm": lambda x, weight: to_channels_first(
        F.rms_norm(to_channels_last(x), [CHANNELS], weight[0, :, 0, 0], 1e-6)
    ),
    "permute": lambda x, weight: to_channels_first(to_channels_last(x)),
    "cat": lambda x, weight: torch.cat([x, x * 2], 1),
    "concat": lambda x, weight: torch.concat([x, x], 1),
    "chunk": lambda x, weight: x.chunk(2, 1)[1],
    "split": lambda x, weight: x.split(5, 1)[1],
    "mul, per image": lambda x, weight: x * x.mean((2, 3), keepdim=True),
    "addcmul": lambda x, weight: torch.addcmul(x, x, get_channel_values(weight)),
    "clamp": lambda x, weight: x.clamp(-1, 1),
    "dropout": lambda x, weight: F.dropout(x, 0.5, training=False),
    "pow": lambda x, weight: x.pow(3),
    "__rsub__": lambda x, weight: 1 - x,
    "__rtruediv__": lambda x, weight: 1 / (x.abs() + 1),
    "__rdiv__": lambda x, weight: 2 / (x.abs() + 1),
    "__getitem__": lambda x, weight: x[:, 3:9],
    "clamp_min": lambda x, weight: x.clamp_min(0.2),
    "clip": lambda x, weight: x.clip(max=0.7),
    "expand_as": lambda x, weight: x * x.mean((2, 3), keepdim=True).expand_as(x),
    "normalize": lambda x, weight: F.normalize(x),
    "narrow": lambda x, weight: to_channels_first(to_channels_last(x).narrow(-1, -9, 4)),
    "softmax": lambda x, weight: x.softmax(1),
    "__rpow__": lambda x, weight: 2**x,
    "pad_same": lambda x, weight: pad_same(x, 5, 2, 1),
    "to": lambda x, weight: x.to(torch.float64).contiguous(),
}
for name in ("add", "sub", "mul", "multiply", "div", "divide", "true_divide", "maximum", "minimum"):
    CASES[name] = lambda x, weight, name=name: getattr(torch, name)(x, get_channel_values(weight))
for name in ("log", "sqrt", "rsqrt"):
    CASES[name] = lambda x, weight, name=name: getattr(torch, name)(x.abs() + 1)
for name in ("abs", "erf", "exp", "floor", "neg", "sigmoid", "square", "tanh"):
    CASES[name] = lambda x, weight, name=name: getattr(torch, name)(x)
for name in ("elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish"):
    CASES[name] = lambda x, weight, name=name: getattr(F, name)(x)
for name in ("celu", "relu", "relu6", "selu", "silu", "softplus"):
    CASES[name] = lambda x, weight, name=name: getattr(F, name)(x)
for name in ("amax", "amin", "mean", "norm", "std", "sum", "var"):
    for axes in ((2, 3), (1, 2, 3), (1,)):
        CASES[f"{name}, over {axes}"] = lambda x, weight, name=name, axes=axes: getattr(x, name)(
            *([2] if name == "norm" else []), dim=axes, keepdim=True
        )

# These functions only copy or cast values, so they need no case.
CAST_FUNCTIONS = {"bfloat16", "cpu", "cuda", "double", "float", "half"}
COPIES_AND_VIEWS = {"clone", "contiguous", "reshape", "view"}


def test_cases_cover_every_supported_function():
    tested = (
        {name.partition(",")[0].strip("_") for name in CASES} | CAST_FUNCTIONS | COPIES_AND_VIEWS
    )
    tested |= {"all", "isfinite", "call_graph_op"}  # see below, and test_any_network.py
    assert {function.__name__.strip("_") for function in HANDLERS} <= tested


def test_isfinite_all_detects_infinity():
    batch = ImageBatch.from_list([torch.ones(2, 3, 4), torch.ones(2, 1, 1)])
    assert torch.isfinite(to_channels_last(batch)).all()
    batch.values[-1, 0] = torch.inf
    assert not torch.isfinite(batch).all()


@pytest.fixture(scope="module", params=["constant", "noisy"])
def feature_maps(request):
    torch.manual_seed(0)
    images = [torch.randn(CHANNELS, *size) + 0.5 for size in SIZES]
    if request.param == "constant":  # The top left corner stays random.
        for image in images:
            image[:, 20:] = image[:, :20, 30:] = image[:, :1, :1].clone()
    return images


def run_case(case, images, parameters, layout):
    """Return the output, input gradient and parameter gradient as flat float64 tensors.

    `layout` is "ragged" for one ImageBatch, or "dense" for one torch tensor per image.
    """
    leaves = [tensor.detach().requires_grad_() for tensor in (parameters, *images)]
    parameters, *images = leaves
    if layout == "ragged":
        outputs = list(case(ImageBatch.from_list(images), parameters))
    else:
        outputs = [case(image[None], parameters)[0] for image in images]
    # grad_output is constant wherever the output is, which maximizes accumulated rounding error.
    grad_outputs = [(output.detach() * 0.1).float().tanh().to(output) + 0.3 for output in outputs]
    grad_parameters, *grad_images = torch.autograd.grad(
        outputs, leaves, grad_outputs, materialize_grads=True
    )
    return [
        torch.cat([tensor.detach().flatten() for tensor in tensors]).to("cpu", torch.float64)
        for tensors in (outputs, grad_images, [grad_parameters])
    ]


@pytest.mark.parametrize("name", CASES)
def test_ragged_error_is_comparable_to_dense_error(device, name, feature_maps):
    images = feature_maps[:1] if name == "batch_norm" else feature_maps
    parameters, case = torch.rand(CHANNELS, CHANNELS, 3, 3) / 8 + 0.1, CASES[name]
    float64_results = run_case(
        case, [image.double() for image in images], parameters.double(), "dense"
    )
    # On a GPU, linear is torch's own kernel, whose weight gradient is less accurate than the CPU's.
    dense_device = device if name == "linear" else "cpu"
    dense_results = run_case(
        case, [image.to(dense_device) for image in images], parameters.to(dense_device), "dense"
    )
    ragged_results = run_case(
        case, [image.to(device) for image in images], parameters.to(device), "ragged"
    )
    quantities = ("output", "input gradient", "parameter gradient")
    for quantity, actual, baseline, expected in zip(
        quantities, ragged_results, dense_results, float64_results, strict=True
    ):
        tolerance = max(2 * (baseline - expected).norm(), 5e-6 * expected.norm())
        assert (actual - expected).norm() <= tolerance, quantity


def test_sync_batch_norm_in_one_process_matches_float64(device, feature_maps):
    install_adapters(norm := nn.SyncBatchNorm(CHANNELS, device=device))
    actual = norm(ImageBatch.from_list(feature_maps[:1]).to(device))[0]
    expected = nn.BatchNorm2d(CHANNELS).double()(feature_maps[0][None].double())[0]
    assert (actual.cpu() - expected).norm() <= 1e-6 * expected.norm()
