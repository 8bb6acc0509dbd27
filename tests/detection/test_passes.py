"""Check which operators the graph passes fuse, and that the results still match eager torch."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import SqueezeExcitation

import nopad
from models import assert_same_detections, detect_unbatched
from nopad import ImageBatch
from nopad._tracing.runner import GraphRunner
from roi_inputs import make_random_batch

pytestmark = pytest.mark.cpu_only


class ParallelBranches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, features):
        first_output, *other_outputs = (branch(features) for branch in self.branches)
        return sum(other_outputs, first_output)


class CombineWithInput(nn.Module):
    """Computes `combine(x, layer(x))`."""

    def __init__(self, combine, layer):
        super().__init__()
        self.combine, self.layer = combine, layer

    def forward(self, x):
        return self.combine(x, self.layer(x))


def make_batch_norm():
    norm = nn.BatchNorm2d(8)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


def make_conv_norm(kernel_size, stride=1, padding=0, **options):
    return nn.Sequential(
        nn.Conv2d(8, 8, kernel_size, stride, padding, **options), make_batch_norm()
    )


def profile_op_names(function):
    with torch.profiler.profile() as profile:
        function()
    return [event.name for event in profile.events()]


def verify_and_profile_ops(module, sizes=((9, 12), (5, 7)), *, requires_grad):
    """Assert that the traced `module` matches eager torch. Return the profiled operator names."""
    module = module.double().eval().requires_grad_(requires_grad)
    images = [4 * torch.randn(8, *size).double() for size in sizes]
    batch = ImageBatch.from_list(images)
    graph = GraphRunner().get_graph("module", module, batch)
    actual = graph(batch).values
    expected = ImageBatch.from_list(module(image[None])[0] for image in images).values
    torch.testing.assert_close(actual, expected)
    if requires_grad:
        parameters = list(module.parameters())
        torch.testing.assert_close(
            torch.autograd.grad(actual.square().sum(), parameters),
            torch.autograd.grad(expected.square().sum(), parameters),
        )
    return profile_op_names(lambda: graph(batch))


@pytest.mark.parametrize(
    ("make_branches", "expected_conv_count"),
    [
        (lambda: [make_conv_norm(3, 1, 1), make_conv_norm(1)], 1),
        (lambda: [make_conv_norm(1), make_conv_norm(3, 1, 1), make_batch_norm()], 1),
        (
            lambda: [
                make_batch_norm(),
                make_conv_norm(3, 1, 1, groups=8),
                make_conv_norm(1, groups=8),
            ],
            1,
        ),
        (lambda: [make_conv_norm(3, 1, 1, groups=2), make_batch_norm()], 1),
        (lambda: [make_conv_norm(3, 2, 1), make_conv_norm(1, 2)], 1),
        (
            lambda: [
                make_conv_norm(5, 1, 2),
                make_conv_norm((1, 3), 1, (0, 1)),
                make_conv_norm((3, 1), 1, (1, 0)),
            ],
            1,
        ),
        (lambda: [make_conv_norm(3, 1, 2, dilation=2), make_conv_norm(1)], 1),
        (lambda: [make_conv_norm(3, 1, 2, dilation=2), make_conv_norm(3, 1, 1)], 2),
        (lambda: [make_conv_norm(3, 1, 1, groups=2), make_conv_norm(1)], 2),
        (lambda: [make_conv_norm(3, 1, 1), nn.Sequential(make_conv_norm(1), nn.ReLU())], 2),
        (lambda: [make_conv_norm((1, 3), 1, (0, 1)), make_conv_norm((3, 1), 1, (1, 0))], 2),
    ],
)
def test_parallel_branches_merge_when_compatible(make_branches, expected_conv_count):
    op_names = verify_and_profile_ops(ParallelBranches(*make_branches()), requires_grad=True)
    assert op_names.count("nopad::packed_conv2d") == expected_conv_count


@pytest.mark.parametrize("activation_class", [nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU])
def test_activation_is_fused_only_without_gradients(activation_class):
    module = nn.Sequential(make_conv_norm(3, 1, 1), activation_class())
    activation_op_names = {
        f"aten::{name}" for name in ("relu6", "hardtanh", "hardswish", "silu", "gelu")
    }
    assert activation_op_names & set(verify_and_profile_ops(module, requires_grad=True))
    assert not activation_op_names & set(verify_and_profile_ops(module, requires_grad=False))


def test_float32_silu_matches_torch_up_to_second_derivative():
    module = CombineWithInput(
        lambda x, y: torch.cat([x, y], 1), nn.Sequential(nn.Conv2d(8, 11, 1), nn.SiLU())
    )
    batch = make_random_batch([(9, 12)], 8) * 10
    graph, weight = GraphRunner().get_graph("module", module, batch), module.layer[0].weight
    assert "aten::silu" not in profile_op_names(lambda: graph(batch))

    def compute_derivatives(output):
        (gradient,) = torch.autograd.grad(output.sin().mean(), weight, retain_graph=True)
        (gradient_with_graph,) = torch.autograd.grad(output.sin().mean(), weight, create_graph=True)
        (second_order,) = torch.autograd.grad(gradient_with_graph.square().sum(), weight)
        return output, gradient, gradient_with_graph, second_order

    actual = compute_derivatives(graph(batch)[0])
    expected = compute_derivatives(module(batch[0][None])[0])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.GELU("tanh")],
        [nn.Hardtanh(0, 5)],
        [nn.SiLU(), nn.ReLU()],
        [nn.SiLU(), make_batch_norm()],
    ],
)
def test_unfusable_layers_after_conv_match_torch(layers):
    assert verify_and_profile_ops(nn.Sequential(make_conv_norm(1), *layers), requires_grad=False)


def test_squeeze_excitation_uses_fused_channel_scale_kernel():
    op_names = verify_and_profile_ops(SqueezeExcitation(8, 4), requires_grad=True)
    assert "nopad::scale_segments" in op_names
    assert "nopad::segment_sums_backward" not in op_names


def test_x_plus_x_times_gate_becomes_x_times_gate_plus_one():
    module = CombineWithInput(lambda x, gated: x + gated, SqueezeExcitation(8, 4))
    verify_and_profile_ops(module, requires_grad=True)
    batch = make_random_batch([(9, 12)], 8, dtype=torch.float64)
    graph = GraphRunner().get_graph("module", module, batch)
    with torch.profiler.profile(record_shapes=True) as profile:
        graph(batch)
    add_shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::add"]
    assert add_shapes == [[1, 8, 1, 1]]


def test_scalar_multiply_is_folded_before_activation_fusion():
    module = CombineWithInput(lambda _, y: F.silu(y * 0.3), make_conv_norm(3, 1, 1))
    verify_and_profile_ops(module, requires_grad=True)
    assert "aten::silu" not in verify_and_profile_ops(module, requires_grad=False)


class UpsampleConcatNeck(nn.Module):
    """Upsamples a coarse feature map, concatenates it with a fine one, and convolves the result."""

    def __init__(self, *, is_coarse_first, use_scale_factor, kernel_size=1):
        super().__init__()
        self.is_coarse_first, self.use_scale_factor = is_coarse_first, use_scale_factor
        self.downsample = nn.Conv2d(8, 5, 3, 2, 1)
        self.projection = nn.Sequential(
            nn.Conv2d(13, 8, kernel_size, padding="same"), make_batch_norm(), nn.SiLU()
        )

    def forward(self, fine):
        options = {"scale_factor": 2} if self.use_scale_factor else {"size": fine.shape[2:]}
        coarse = F.interpolate(self.downsample(fine), **options)
        inputs = [coarse, fine] if self.is_coarse_first else [fine, coarse]
        return self.projection(torch.cat(inputs, 1))


@pytest.mark.parametrize("is_coarse_first", [False, True])
@pytest.mark.parametrize("use_scale_factor", [False, True])
@pytest.mark.parametrize(("kernel_size", "expected_conv_count"), [(1, 3), (3, 2)])
def test_conv_moves_before_upsampling_only_if_1x1(
    is_coarse_first, use_scale_factor, kernel_size, expected_conv_count
):
    neck = UpsampleConcatNeck(
        is_coarse_first=is_coarse_first, use_scale_factor=use_scale_factor, kernel_size=kernel_size
    )
    sizes = ((10, 12), (4, 6)) if use_scale_factor else ((9, 12), (5, 7))
    op_names = verify_and_profile_ops(neck, sizes, requires_grad=True)
    assert op_names.count("nopad::packed_conv2d") == expected_conv_count


def test_fused_neck_rejects_mismatched_sizes():
    neck = UpsampleConcatNeck(is_coarse_first=True, use_scale_factor=True).eval()
    graph = GraphRunner().get_graph("module", neck, make_random_batch([(4, 6)], 8))
    with pytest.raises(ValueError, match="differ in size"):
        graph(make_random_batch([(5, 6)], 8))


class HgNetBlock(nn.Module):
    """A block of the HGNet backbone: each feature map feeds the next layer and the final `cat`."""

    out_channels = 32

    def __init__(self, channels):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, 2, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, channels, k, 1, k // 2, groups=groups), nn.SiLU())
            for k, groups in ((3, 1), (1, 1), (5, channels))
        )
        self.projection = nn.Conv2d(4 * channels, self.out_channels, 4, 4)

    def forward(self, images):
        features = [self.stem(images)]
        for layer in self.layers:
            features.append(layer(features[-1]))
        return self.projection(torch.cat(features, 1))


class SppfBlock(HgNetBlock):
    """YOLO's spatial pyramid pooling: each max pool reads one `cat` input and writes the next."""

    def __init__(self, channels):
        super().__init__(channels)
        self.layers = nn.ModuleList(nn.MaxPool2d(5, 1, 2) for _ in range(3))


class C2fBlock(nn.Module):
    """YOLOv8's C2f block: a `chunk`, two bottlenecks and a `cat`."""

    out_channels = 32

    def __init__(self, channels):
        super().__init__()

        def make_layer(in_channels, out_channels, *conv_args):
            conv = nn.Conv2d(in_channels, out_channels, *conv_args)
            return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.SiLU())

        self.stem = make_layer(3, 2 * channels, 3, 2, 1)
        self.projection = make_layer(4 * channels, self.out_channels, 4, 4)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(
                make_layer(channels, channels, 3, 1, 1), make_layer(channels, channels, 3, 1, 1)
            )
            for _ in range(2)
        )

    def forward(self, images):
        features = list(self.stem(images).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            features.append(features[-1] + bottleneck(features[-1]))
        return self.projection(torch.cat(features, 1))


# The larger size makes the convolutions use non-temporal stores.
@pytest.mark.parametrize(("channels", "size"), [(19, 64), (48, 640)])
@pytest.mark.parametrize("block_class", [HgNetBlock, SppfBlock, C2fBlock])
def test_concat_block_in_detector_runs_no_copy_or_pointwise_kernel(block_class, channels, size):
    reference = FCOS(
        block_class(channels),
        num_classes=3,
        min_size=size,
        max_size=2 * size,
        anchor_generator=AnchorGenerator(((8,),), (1.0,)),
        head=FCOSHead(32, num_anchors=1, num_classes=3, num_convs=0),
        score_thresh=0,
        topk_candidates=10,
    ).eval()
    nn.init.normal_(reference.head.classification_head.cls_logits.weight, std=0.3)
    nn.init.normal_(reference.head.regression_head.bbox_reg.weight, std=0.3)
    detector = nopad.Detector(nopad.from_torchvision(deepcopy(reference)), threads=1)
    images = [torch.rand(3, size, size + 32), torch.rand(3, size + 64, size)]
    with torch.profiler.profile() as profile:
        actual = detector(images)
    assert_same_detections(actual, detect_unbatched(reference, images))
    node_events = [event for event in profile.events() if event.name.startswith("backbone")]
    op_names = {child.name for event in node_events for child in event.cpu_children}
    # These operators only create scratch memory, views and the tensor of image sizes.
    allowed_op_names = {"aten::empty", "aten::as_strided", "aten::narrow", "aten::to"}
    if block_class is SppfBlock:
        allowed_op_names.add("nopad::max_pool2d")
    assert op_names <= allowed_op_names
