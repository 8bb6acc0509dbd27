"""Tests aliasing: an operation on an ImageBatch returns a view if and only if torch's does."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead

import nopad
from models import assert_same_detections, detect_unbatched, make_random_images, randomize_weights
from nopad._tracing.runner import GraphRunner

pytestmark = pytest.mark.cpu_only

CHANNELS = 4

# Each operation takes the module `layers` and two feature maps of the same shape.
COMMON_OPS = {
    "contiguous": lambda layers, x, y: x.contiguous(),
    "clone": lambda layers, x, y: x.clone(),
    "float": lambda layers, x, y: x.float(),
    "copy": lambda layers, x, y: x.to(torch.float32, copy=True),
    "detach": lambda layers, x, y: x.detach(),
    "dropout": lambda layers, x, y: F.dropout(x, 0.5, training=False),
    "add": lambda layers, x, y: x + y,
    "relu_": lambda layers, x, y: x.relu_(),
    "silu_": lambda layers, x, y: F.silu(x, inplace=True),
    "mul_": lambda layers, x, y: x.mul_(-0.7),
    "add_": lambda layers, x, y: x.add_(y * 0.5),
}
NCHW_OPS = COMMON_OPS | {
    "permute": lambda layers, x, y: x.permute(0, 2, 3, 1),
    "channels last": lambda layers, x, y: x.contiguous(memory_format=torch.channels_last),
    "to channels last": lambda layers, x, y: x.to(memory_format=torch.channels_last),
    "clone contiguous": lambda layers, x, y: x.clone(memory_format=torch.contiguous_format),
    "conv": lambda layers, x, y: layers.conv(x),
    "batch norm": lambda layers, x, y: layers.batch_norm(x),
    "group norm": lambda layers, x, y: F.group_norm(x, 2),
    "instance norm": lambda layers, x, y: F.instance_norm(x),
    "pool": lambda layers, x, y: F.max_pool2d(x, 1),
    "pad": lambda layers, x, y: F.pad(x, (0, 0, 0, 0)),
    "resize": lambda layers, x, y: F.interpolate(x, y.shape[2:]),
    "cat": lambda layers, x, y: torch.cat([x[:, :2], y[:, 2:]], 1),
    "cat of one input": lambda layers, x, y: torch.cat([x], 1),
    "gate": lambda layers, x, y: y.mean(1, keepdim=True).sigmoid() * x,
    "chunk in place": lambda layers, x, y: (x.chunk(2, 1)[1].neg_(), x)[1],
}
NHWC_OPS = COMMON_OPS | {
    "permute": lambda layers, x, y: x.permute(0, 3, 1, 2),
    "linear": lambda layers, x, y: layers.linear(x),
    "layer norm": lambda layers, x, y: F.layer_norm(x, [CHANNELS]),
    "rms norm": lambda layers, x, y: F.rms_norm(x, [CHANNELS]),
}
# These operations are sampled more often, since they create or expose aliasing.
OVERSAMPLED_OPS = ["permute", "contiguous", "mul_"] * 5


class RandomProgram(nn.Module):
    """Applies `steps` to earlier results. It sums all results, which exposes in-place changes."""

    out_channels = CHANNELS

    def __init__(self, steps):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 8, 8)
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.batch_norm, self.linear = nn.BatchNorm2d(CHANNELS), nn.Linear(CHANNELS, CHANNELS)
        self.steps = steps

    def forward(self, images):
        values = [(self.stem(images), False)]
        for name, x_index, y_index in self.steps:
            (x, is_nhwc), (y, _) = values[x_index], values[y_index]
            result = (NHWC_OPS if is_nhwc else NCHW_OPS)[name](self, x, y)
            values.append((result, is_nhwc != (name == "permute")))
        features = (x.permute(0, 3, 1, 2) if is_nhwc else x for x, is_nhwc in values)
        return sum(x * (0.3 + 0.1 * index) for index, x in enumerate(features))


def make_random_steps(seed):
    """Return 12 steps, each an operation's name and the indices of its two operands."""
    rng, is_nhwc, steps = random.Random(seed), [False], []
    for value_count in range(1, 13):
        x_index = max(rng.randrange(value_count) for _ in range(4))  # This favors recent values.
        y_index = rng.choice([i for i in range(value_count) if is_nhwc[i] == is_nhwc[x_index]])
        name = rng.choice([*(NHWC_OPS if is_nhwc[x_index] else NCHW_OPS), *OVERSAMPLED_OPS])
        steps.append((name, x_index, y_index))
        is_nhwc.append(is_nhwc[x_index] != (name == "permute"))
    return steps


@settings(max_examples=300)
@given(seed=st.integers(0, 2**31))
@torch.no_grad()
def test_random_program_matches_torch_in_eager_and_graph_mode(seed):
    torch.manual_seed(seed)
    module = RandomProgram(make_random_steps(seed)).eval()
    images = make_random_images([(24, 40), (32, 16)])
    expected = [module(image[None])[0] for image in images]
    batch = nopad.ImageBatch.from_list(images)
    for features in (module(batch), GraphRunner()("backbone", module, batch)):
        torch.testing.assert_close(
            features.unbind(), expected, rtol=1e-3, atol=1e-3, msg=str(module.steps)
        )


def make_fcos(backbone):
    anchors = AnchorGenerator(((8,),), (1.0,))
    head = FCOSHead(CHANNELS, num_anchors=1, num_classes=2, num_convs=0)
    torchvision_model = FCOS(
        backbone,
        num_classes=2,
        min_size=32,
        max_size=64,
        anchor_generator=anchors,
        head=head,
        score_thresh=0,
        nms_thresh=1,
    )
    return randomize_weights(torchvision_model).eval()


def test_saved_random_program_matches_torch_unless_save_rejects_it(tmp_path):
    images, error_messages = make_random_images([(24, 40), (32, 16)]), []
    for seed in range(30):
        torchvision_model = make_fcos(RandomProgram(make_random_steps(seed)))
        expected = detect_unbatched(torchvision_model, images)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            model = nopad.from_torchvision(torchvision_model)
            assert_same_detections(model(images), expected)
            try:
                nopad.save(model, model_path := tmp_path / "model")
            except ValueError as error:
                error_messages.append(str(error))
                continue
        for detect in (nopad.Detector(model_path), nopad.load(model_path).eval()):
            assert_same_detections(detect(images), expected)
    assert len(error_messages) < 15
    assert all("changed in place through a view" in message for message in error_messages)


class MutatesInputCopy(nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 8, 8)

    def forward(self, images):
        return self.stem(images.clone().mul_(2) + images)


def test_trace_allows_in_place_operation_on_input_copy():
    torchvision_model, images = make_fcos(MutatesInputCopy()), make_random_images([(24, 40)])
    actual = nopad.Detector(nopad.from_torchvision(torchvision_model))(images)
    assert_same_detections(actual, detect_unbatched(torchvision_model, images))


class BranchesOnInputType(MutatesInputCopy):
    def forward(self, images):
        return self.stem(images) * (1 if isinstance(images, torch.Tensor) else 2)


def test_save_rejects_graph_that_differs_from_module_on_dense_tensors(tmp_path):
    with pytest.raises(ValueError, match="output differs from its trace"):
        nopad.save(nopad.from_torchvision(make_fcos(BranchesOnInputType())), tmp_path / "model")
