"""Compare each graph operator with torch: eagerly, traced, after `nopad.load` and in `Detector`."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import nopad
from models import assert_same_detections, detect_unbatched, make_random_images, randomize_weights
from nopad import _C, ImageBatch
from nopad._batches.functions import pad_same
from nopad._tracing.runner import GraphRunner

pytestmark = pytest.mark.cpu_only

CHANNELS = 8
# Keyword arguments of the pointwise operators. Any that is not listed is set to 0.7.
ATTRIBUTE_VALUES = {"min": 0.3, "max": 0.9, "min_val": -0.3, "max_val": 0.4, "approximate": "tanh"}
REDUCTIONS = ("amax", "amin", "mean", "norm", "std", "sum", "var")


def apply_channels_last(function, x, *arguments):
    return function(x.permute(0, 2, 3, 1), *arguments).permute(0, 3, 1, 2)


def roll_last_dim(tokens):
    return torch.cat(tokens.split([3, 5], -1)[::-1], -1)


def make_pointwise_case(signature):
    function = getattr(F, signature.name, None) or getattr(torch, signature.name)
    attributes = {name: ATTRIBUTE_VALUES.get(name, 0.7) for name in signature.attribute_names}

    def run_case(x, weight):
        if signature.name in ("log", "pow", "rsqrt", "sqrt"):
            x = x.abs() + 0.5
        other_operands = [weight[:, :1, :1, 0].abs() + 0.5] * (signature.operand_count - 1)
        return function(x, *other_operands, **attributes)

    return run_case


def make_reduction_case(name):
    def run_case(x, weight):
        reduce = getattr(x, name)
        return x + reduce(dim=(2, 3), keepdim=True).tanh() + reduce(dim=1, keepdim=True)

    return run_case


# Each case takes a feature map `x` and a [CHANNELS, CHANNELS, 3, 3] `weight`. Its key is the name
# of the operator, optionally followed by a comma and a variant.
OPERATOR_CASES = {
    **{
        signature.name: make_pointwise_case(signature)
        for signature in _C.get_pointwise_signatures()
    },
    **{name: make_reduction_case(name) for name in REDUCTIONS},
    "adaptive_avg_pool2d": lambda x, weight: x + F.adaptive_avg_pool2d(x, 2)[:, :, :1, 1:],
    "avg_pool2d": lambda x, weight: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "batch_norm": lambda x, weight: F.batch_norm(
        x, weight[0, :, 0, 0].detach(), weight[1, :, 0, 0].detach().exp()
    ),
    "cat": lambda x, weight: torch.cat([x[:, 5:], x.narrow(1, -CHANNELS, 5)], 1),
    "conv2d": lambda x, weight: F.conv2d(x, weight, weight[0, :, 0, 0], 1, 2, 2),
    "conv2d, same padding": lambda x, weight: F.conv2d(x, weight[..., :2], padding="same"),
    "conv_transpose2d": lambda x, weight: F.conv_transpose2d(x, weight, padding=1),
    "detach": lambda x, weight: x.detach() * 2,
    "div, aliases": lambda x, weight: torch.divide(x, 2).true_divide(3),
    "group_norm": lambda x, weight: F.group_norm(x, 2, weight[0, :, 0, 0]),
    "instance_norm": lambda x, weight: F.instance_norm(x),
    "interpolate": lambda x, weight: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "interpolate, to input size": lambda x, weight: F.interpolate(F.max_pool2d(x, 2), x.shape[2:]),
    "layer_norm": lambda x, weight: apply_channels_last(
        F.layer_norm, x, [CHANNELS], weight[0, :, 0, 0]
    ),
    "linear": lambda x, weight: apply_channels_last(F.linear, x, weight[:, :, 0, 0]),
    "max_pool2d": lambda x, weight: F.max_pool2d(x, 3, 1, 1),
    "mul, alias": lambda x, weight: torch.multiply(x, x),
    "narrow": lambda x, weight: apply_channels_last(roll_last_dim, x),
    "number": lambda x, weight: 2**x,  # A "number" node is a scalar constant.
    "pad": lambda x, weight: F.avg_pool2d(F.pad(x, (2, 0, 1, 1), "replicate"), 3, 1),
    "pad_same": lambda x, weight: F.max_pool2d(pad_same(x, 2, 1, 1, is_lowest=True), 2, 1),
    "permute": lambda x, weight: F.conv2d(x, weight.transpose(0, 1), padding=1),
    "reshape": lambda x, weight: x * weight[0, :, 0, 0].reshape(1, -1, 1, 1),
    "rms_norm": lambda x, weight: apply_channels_last(
        F.rms_norm, x, [CHANNELS], weight[0, :, 0, 0], 1e-5
    ),
    "softmax": lambda x, weight: F.softmax(x, 1) + apply_channels_last(torch.softmax, x, -1),
}
# Tracing a torch function in eval mode cannot produce these operators, so other files test them.
# "count" increments a batch norm's num_batches_tracked.
OPERATORS_TESTED_ELSEWHERE = {
    *("bernoulli", "count", "dropout", "dropout2d", "uniform"),  # test_loaded_training.py
    *("diagonal_weight", "subpixel_weight"),  # test_rules.py
    *("merge_patches", "window_attention"),  # test_any_network.py
    *("depth_to_space", "select_channels", "space_to_depth"),  # onnx_files/test_network.py
}


class SingleOperatorBackbone(nn.Module):
    out_channels = CHANNELS

    def __init__(self, operator_fn):
        super().__init__()
        self.stem, self.operator_fn = nn.Conv2d(3, CHANNELS, 8, 8), operator_fn
        self.operator_weight = nn.Parameter(torch.randn(CHANNELS, CHANNELS, 3, 3) / 4)

    def forward(self, images):
        return self.operator_fn(self.stem(images), self.operator_weight)


def read_operator_names(path):
    """Return the names of all operators in the graphs of the model file at `path`."""
    names = set()
    with safe_open(path, "pt") as file:
        json.loads(file.metadata()["graphs"], object_hook=lambda node: names.add(node.get("op")))
    return names


def test_every_registered_operator_has_a_test():
    tested = {name.partition(",")[0] for name in OPERATOR_CASES} | OPERATORS_TESTED_ELSEWHERE
    # test_released_formats.py tests the operators in these files against the transformers library.
    for path in (Path(__file__).parents[1] / "fixtures").glob("version_3_*.safetensors"):
        tested |= read_operator_names(path)
    assert set(_C.get_operator_names()) - tested == set()


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("name", OPERATOR_CASES)
def test_operator_matches_torch_in_every_execution_mode(name, tmp_path):
    anchors = AnchorGenerator(((8,),), (1.0,))
    head = FCOSHead(CHANNELS, num_anchors=1, num_classes=2, num_convs=0)
    no_filtering_options = {"score_thresh": 0, "nms_thresh": 1, "detections_per_img": 1000}
    reference = FCOS(
        SingleOperatorBackbone(OPERATOR_CASES[name]),
        num_classes=2,
        min_size=32,
        max_size=64,
        anchor_generator=anchors,
        head=head,
        **no_filtering_options,
    )
    images, path = make_random_images([(24, 40), (32, 16)]), tmp_path / "model.safetensors"
    eager, batch = randomize_weights(reference).eval().backbone, ImageBatch.from_list(images)
    nopad.save(nopad.from_torchvision(reference), path)
    assert name.partition(",")[0] in read_operator_names(path)

    expected = [eager(image[None])[0] for image in images]
    loaded = nopad.load(path).backbone.eval()
    traced = GraphRunner().get_graph("backbone", eager, batch)
    for backbone in (eager, traced, loaded):
        torch.testing.assert_close(backbone(batch).unbind(), expected)
    torch.testing.assert_close([loaded(image[None])[0] for image in images], expected)
    assert_same_detections(nopad.Detector(path)(images), detect_unbatched(reference, images))
