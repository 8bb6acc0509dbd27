"""A layer's output for each image of an ImageBatch equals its output for the unbatched image."""

import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation

from models import make_small_rcnn
from nopad import BoxBatch, ImageBatch
from nopad._tracing.adapters import install_adapters
from nopad._tracing.runner import GraphRunner
from roi_inputs import image_sizes, make_random_batch, seeds

SIZES = [(12, 12), (24, 24), (7, 19)]


def assert_matches_unbatched(layer, batch, parameters=()):
    inputs = [batch.values.requires_grad_(), *parameters]
    output = layer(batch)
    expected = [layer(image[None].contiguous())[0] for image in batch]
    torch.testing.assert_close(output.unbind(), expected)
    with torch.no_grad():  # Inference uses different kernels from training.
        torch.testing.assert_close(layer(batch).unbind(), expected)
    grad_output = torch.randn_like(output.values)
    results = (output.values, ImageBatch.from_list(expected).values)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad_output) for y in results))


@given(
    seed=seeds,
    sizes=image_sizes,
    kernel=st.sampled_from([1, 3, 7, (1, 3)]),
    stride=st.sampled_from([1, 2, (2, 1)]),
    dilation=st.sampled_from([1, 1, 2]),
    groups=st.sampled_from([1, 1, 2]),
    bias=st.booleans(),
)
def test_conv2d_matches_unbatched(device, seed, sizes, kernel, stride, dilation, groups, bias):
    torch.manual_seed(seed)
    layer = nn.Conv2d(4, 6, kernel, stride, 0, dilation, groups, bias).to(device, torch.float64)
    layer.padding = tuple(size // 2 * dilation for size in layer.kernel_size)
    batch = make_random_batch(sizes, 4, device, torch.float64)
    assert_matches_unbatched(layer, batch, layer.parameters())


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 2, 3),
        nn.Conv2d(4, 2, 1, padding=1),
        nn.Conv2d(4, 2, 3, padding="same"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True),
        nn.MaxPool2d(1, 2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5, mode="bilinear", recompute_scale_factor=1),
        nn.ConstantPad2d(1, value=True),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
        # The next three layers exceed a model file's stride, dilation or padding limit.
        nn.ConvTranspose2d(4, 2, 5, 5),
        nn.Conv2d(4, 2, 3, padding=70, dilation=70),
        nn.ZeroPad2d((70, -2, 0, 1)),
        # The next two layers have no nopad kernel, and run in torch image by image.
        nn.Upsample(scale_factor=0.4, mode="area"),
        nn.ConstantPad3d((1, 0, 0, 1, 2, 1), 0.5),
        nn.Upsample((5, 9), mode="bilinear"),
        nn.BatchNorm2d(4).eval(),
        FrozenBatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True), nn.Hardswish(), nn.GELU()),
        SqueezeExcitation(4, 2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_module_matches_unbatched(device, layer):
    batch = make_random_batch(SIZES, 4, device, torch.float64)
    assert_matches_unbatched(layer.to(device, torch.float64), batch, layer.parameters())


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolate_to_shape_of_another_batch_matches_unbatched(device, mode):
    def add_low_pass(x):
        return x + F.interpolate(F.avg_pool2d(x, 3), size=x.shape[-2:], mode=mode)

    assert_matches_unbatched(add_low_pass, make_random_batch(SIZES, 3, device, torch.float64))


def test_interpolate_to_mixed_size_or_with_antialias_matches_unbatched(device):
    def resize_height_to_width(x):
        return F.interpolate(x, (x.shape[3], 5), mode="bilinear")

    def resize_with_antialias(x):
        return F.interpolate(x, F.max_pool2d(x, 2).shape[2:], mode="bilinear", antialias=True)

    for layer in (resize_height_to_width, resize_with_antialias):
        assert_matches_unbatched(layer, make_random_batch(SIZES, 3, device, torch.float64))


def test_conv2d_supports_torch_func_jvp():
    batch, layer = make_random_batch(SIZES, 16), nn.Conv2d(16, 16, 3, bias=False)
    _, tangent = torch.func.jvp(
        lambda values: layer(batch.with_values(values)).values, (batch.values,), (batch.values,)
    )
    torch.testing.assert_close(tangent, layer(batch).values)


def test_arithmetic_and_cat_match_unbatched(device):
    scale = torch.rand(1, 3, 1, 1, device=device, dtype=torch.float64)

    def combine(x):
        return torch.cat([1 - x * scale, (scale + x).sigmoid() / 2, -x], dim=1)

    assert_matches_unbatched(combine, make_random_batch(SIZES, 3, device, torch.float64))


def test_upsample_add_matches_interpolate_and_add(device):
    fine, coarse = (
        make_random_batch(sizes, 3, device, torch.float64)
        for sizes in ([(5, 4), (2, 7)], [(3, 2), (1, 4)])
    )

    def add(fine_values, coarse_values):
        # Each list holds the (height, width) of both images, flattened.
        return torch.ops.nopad.upsample_add(fine_values, [5, 4, 2, 7], coarse_values, [3, 2, 1, 4])

    expected = [
        fine_values + F.interpolate(coarse_values[None], fine_values.shape[1:])[0]
        for fine_values, coarse_values in zip(fine, coarse, strict=True)
    ]
    torch.testing.assert_close(fine.with_values(add(fine.values, coarse.values)).unbind(), expected)
    assert torch.autograd.gradcheck(
        add, (fine.values.requires_grad_(), coarse.values.requires_grad_())
    )


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 3, 1), nn.MaxPool2d(2), nn.AvgPool2d(2)]
)
def test_layer_passes_gradcheck(device, layer):
    batch = make_random_batch([(3, 4), (2, 2)], 2, device, torch.float64)
    layer = layer.to(device, torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: layer(batch.with_values(x)).values,
        batch.values.requires_grad_(),
        nondet_tol=1e-12,
    )


def test_torchvision_resnet_fpn_and_rpn_head_match_unbatched(device):
    model = make_small_rcnn("bottleneck").to(device, torch.float64)
    batch = make_random_batch([(70, 45), (33, 100)], 3, device, torch.float64)

    def run_rpn(images):
        objectness, deltas = model.rpn.head(list(model.backbone(images).values()))
        return objectness + deltas

    outputs = run_rpn(batch)
    for index, image in enumerate(batch):
        torch.testing.assert_close([level[index][None] for level in outputs], run_rpn(image[None]))


def test_batch_norm_running_statistics_equal_var_mean_of_all_pixels(device):
    batch, norm = make_random_batch(SIZES, 2, device), nn.BatchNorm2d(2, momentum=1, device=device)
    norm(batch)
    pixels = torch.cat([image.flatten(1) for image in batch], dim=1)
    torch.testing.assert_close((norm.running_var, norm.running_mean), torch.var_mean(pixels, 1))


def test_unsupported_call_error_names_the_function_or_argument():
    batch = make_random_batch(SIZES, 2)
    with pytest.raises(NotImplementedError, match=r"support flip: batch\.map"):
        torch.flip(batch, [3])
    with pytest.raises(AttributeError, match=r"support view: batch\.map"):
        batch.view(-1)
    with pytest.raises(ValueError, match=r"softmax: dim must be .* channel axis, 1, got 0"):
        batch.softmax(0)
    with pytest.raises(IndexError, match="narrow: start must be at least -2, got -3"):
        batch.narrow(1, -3, 1)
    with pytest.raises(ValueError, match="does not broadcast"):
        batch + torch.ones(2)
    with pytest.raises(ValueError, match="the images differ in size"):
        make_random_batch([(2, 3)], 1) + make_random_batch([(3, 2)], 1)
    with pytest.raises(ValueError, match="image 2 of size 7x19 is smaller than the 9x9 kernel"):
        nn.Conv2d(2, 1, 9)(batch)
    with pytest.raises(ValueError, match="input has 2 channels but weight"):
        nn.Conv2d(3, 1, 1)(batch)


def test_map_applies_an_unsupported_function_to_each_image():
    batch = make_random_batch(SIZES, 2)
    assert_matches_unbatched(
        lambda x: x.map(lambda y: y.flip(3)) if x is batch else x.flip(3), batch
    )


@pytest.mark.parametrize("training", [False, True])
def test_sync_batch_norm_in_one_process_is_bitwise_equal_to_batch_norm(device, training):
    batch = make_random_batch(SIZES, 8, device)
    sync_norm = nn.SyncBatchNorm(8, device=device).train(training)
    norm = nn.BatchNorm2d(8, device=device).train(training)
    install_adapters(sync_norm)
    actual = (sync_norm(batch).values, sync_norm.state_dict())
    torch.testing.assert_close(actual, (norm(batch).values, norm.state_dict()), rtol=0, atol=0)


def test_sync_batch_norm_subclass_keeps_its_activation_when_traced(device):
    class SyncBatchNormRelu(nn.SyncBatchNorm):
        def forward(self, input):
            return super().forward(input).relu()

    batch, norm = make_random_batch(SIZES, 8, device), SyncBatchNormRelu(8, device=device).eval()
    graph = GraphRunner().get_graph("norm", norm, batch)
    torch.testing.assert_close(graph(batch).unbind(), [norm(image[None])[0] for image in batch])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpoint_raises_if_reentrant_and_matches_gradient_otherwise():
    batch, layer = make_random_batch(SIZES, 2), nn.Conv2d(2, 2, 3)
    with pytest.raises(RuntimeError, match="would drop its gradient"):
        checkpoint(layer, batch, use_reentrant=True)
    outputs = (checkpoint(layer, batch, use_reentrant=False), layer(batch))
    torch.testing.assert_close(
        *(torch.autograd.grad(y.values.sum(), layer.weight) for y in outputs)
    )


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
def test_equality_operators_raise_unless_result_is_same_for_all_images(compare):
    batch, boxes = make_random_batch([(4, 4), (4, 6)], 2), BoxBatch.from_list([torch.ones(1, 4)])
    _, _, height, width = batch.shape
    for pair in (
        (batch, 0),
        (batch, batch + 1),
        (batch, torch.zeros(1)),
        (batch.permute(0, 2, 3, 1), 0.5),
        (boxes, boxes.clone()),
        (height, 4),
        (height, width),
        (batch.shape[2:], (4, 4)),
    ):
        for operands in (pair, pair[::-1]):
            with pytest.raises((TypeError, NotImplementedError)):
                compare(*operands)
    assert compare(batch.shape, (batch + 1).shape) == compare(1, 1)
    assert compare(batch.shape, F.max_pool2d(batch, 2).shape) == compare(1, 2)
    assert compare(batch, None) == compare(1, None)
    assert {batch: 1}[batch] == 1
