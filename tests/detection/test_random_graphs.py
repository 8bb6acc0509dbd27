"""Compare random graphs, after `Detector`'s fusion and memory planning, with eager torch."""

import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import SqueezeExcitation

import nopad
from models import assert_same_detections, detect_unbatched, make_random_images, randomize_weights
from tiny_yolo import export_tiny_yolo

pytestmark = pytest.mark.cpu_only

CHANNELS, BLOCK_COUNT = 16, 14
# Values of NOPAD_BAND_ROWS. None leaves it unset, which selects the cost model.
BAND_ROW_SETTINGS = [None, "0", "1", "3", "8"]


def concat_channel_slices(x, y):
    return torch.cat([x.chunk(2, 1)[1], y[:, 4:][:, : CHANNELS // 2]], 1)


def upsample_and_concat(x, y):
    return torch.cat([F.interpolate(x, scale_factor=2), F.interpolate(y, scale_factor=2)], 1)


def add_resized(x, y):
    return x + F.interpolate(y, x.shape[2:])


# Each function computes a feature map from its `layers` and two earlier feature maps, `x` and `y`.
BLOCK_FUNCTIONS = {
    "conv": lambda layers, x, y: layers.conv(x),
    "norm": lambda layers, x, y: F.silu(layers.norm(layers.conv(x)), inplace=True),
    "add before activation": lambda layers, x, y: (layers.conv(x) + y).relu_(),
    "add after activation": lambda layers, x, y: y + F.silu(layers.conv(x)),
    "in-place add": lambda layers, x, y: layers.conv(x).relu().add_(y),
    "activation": lambda layers, x, y: F.hardswish(x),
    "add": lambda layers, x, y: x + y,
    "pool": lambda layers, x, y: F.max_pool2d(x, 3, 1, 1),
    "upsample": lambda layers, x, y: F.avg_pool2d(layers.projection(upsample_and_concat(x, y)), 2),
    "identity": lambda layers, x, y: F.interpolate(x, y.shape[2:]).detach(),
    "cat": lambda layers, x, y: layers.projection(torch.cat([x, y], 1)),
    "cat of chunks": lambda layers, x, y: layers.projection(torch.cat([*x.chunk(2, 1), y], 1)),
    "nested cat": lambda layers, x, y: layers.projection(
        torch.cat([concat_channel_slices(x, y), layers.conv(y)], 1)
    ),
    "nested views": lambda layers, x, y: concat_channel_slices(x, y),
    "repeated cat": lambda layers, x, y: layers.projection(torch.cat(2 * [layers.conv(x)], 1)),
    "resized residual": lambda layers, x, y: add_resized(layers.conv(x), F.max_pool2d(y, 3, 2, 1)),
    "upsampled residual": lambda layers, x, y: F.silu(
        layers.projection(torch.cat([F.interpolate(F.max_pool2d(y, 3, 2, 1), x.shape[2:]), x], 1))
    ),
    "folded pool pad": lambda layers, x, y: F.max_pool2d(
        F.pad(x, (0, 2, 2, 0), value=-torch.inf), 3, 1
    ),
    "unfolded pad": lambda layers, x, y: F.max_pool2d(F.pad(x, (1, 0, 0, 1)), 2, 1),
    "constants": lambda layers, x, y: ((1 - x) * 0.75 + y / 2).clamp(-1, 2),
    "gate": lambda layers, x, y: F.leaky_relu(x, 0.1) * y.sigmoid(),
    "mean": lambda layers, x, y: x - y.mean((2, 3), keepdim=True),
    "eager operator": lambda layers, x, y: layers.conv(x.tanh()) + y,
}


def make_bottleneck(rng, input_channels, layer, output_channels):
    """Return `layer` between two 1x1 convolutions from and to CHANNELS."""
    activation = rng.choice([nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU])
    return nn.Sequential(
        nn.Conv2d(CHANNELS, input_channels, 1),
        activation(),
        layer,
        activation(),
        nn.Conv2d(output_channels, CHANNELS, 1),
    )


def make_conv_bottleneck(rng, input_channels, output_channels, kernel_size, **options):
    padding = kernel_size // 2 * options.get("dilation", 1)
    conv = nn.Conv2d(input_channels, output_channels, kernel_size, padding=padding, **options)
    return make_bottleneck(rng, input_channels, conv, output_channels)


class SharedInputConvs(nn.Module):
    """Convolutions that read one quantized input in fast and int8 precision."""

    def __init__(self, input_channels):
        super().__init__()
        self.pointwise = nn.Conv2d(input_channels, 64, 1)
        self.vertical = nn.Conv2d(input_channels, 67, (3, 1), padding=(1, 0))

    def forward(self, x):
        return torch.cat([self.pointwise(x), self.vertical(x)], 1)


# Each function returns a module of one feature map. An output of another size is resized back.
MODULE_FACTORIES = {
    "depthwise": lambda rng: make_conv_bottleneck(
        rng, 37, 37, rng.choice([3, 5, 7]), stride=rng.choice([1, 2]), groups=37
    ),
    "grouped": lambda rng: make_conv_bottleneck(rng, 27, 15, rng.choice([1, 3]), groups=3),
    "dilated": lambda rng: make_conv_bottleneck(rng, 9, 11, rng.choice([3, 5]), dilation=2),
    "Winograd": lambda rng: make_conv_bottleneck(rng, 32, 67, 3),
    "strided Winograd": lambda rng: make_conv_bottleneck(rng, 32, 65, 3, stride=2),
    "large padding": lambda rng: nn.Conv2d(CHANNELS, CHANNELS, 3, 2, padding=(13, 2)),
    "folded conv pad": lambda rng: nn.Sequential(
        nn.ZeroPad2d((2, 0, 0, 2)), nn.Conv2d(CHANNELS, CHANNELS, 3)
    ),
    "same padding": lambda rng: Conv2dSame(CHANNELS, CHANNELS, rng.choice([3, 5]), 2),
    "pixel shuffle": lambda rng: nn.Sequential(
        nn.AvgPool2d(2, ceil_mode=True), nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2), nn.ReLU()
    ),
    "squeeze and excitation": lambda rng: make_bottleneck(rng, 19, SqueezeExcitation(19, 5), 19),
    "wide": lambda rng: make_bottleneck(rng, 133, SharedInputConvs(133), 131),
    "several K slices": lambda rng: make_conv_bottleneck(rng, 515, 64, 1),
}
BLOCK_NAMES = [*BLOCK_FUNCTIONS, *MODULE_FACTORIES]


class RandomBlock(nn.Module):
    def __init__(self, name, rng):
        super().__init__()
        self.name = name
        if name in MODULE_FACTORIES:
            self.module = MODULE_FACTORIES[name](rng)
            return
        kernel_size, groups = rng.choice([1, 3]), rng.choice([1, CHANNELS])
        self.conv = nn.Conv2d(
            CHANNELS, CHANNELS, kernel_size, padding=kernel_size // 2, groups=groups
        )
        self.norm = nn.BatchNorm2d(CHANNELS)
        self.projection = nn.Conv2d(2 * CHANNELS, CHANNELS, 1)

    def forward(self, x, y):
        if self.name in MODULE_FACTORIES:
            return add_resized(y, self.module(x))
        return BLOCK_FUNCTIONS[self.name](self, x, y)


class RandomGraph(nn.Module):
    out_channels = CHANNELS

    def __init__(self, seed, block_count):
        super().__init__()
        rng = random.Random(seed)
        self.stem = nn.Conv2d(3, CHANNELS, 8, 8)
        self.blocks = nn.ModuleList(
            RandomBlock(name, rng) for name in rng.sample(BLOCK_NAMES, block_count)
        )
        # The indices of each block's two inputs.
        self.input_indices = [
            (max(index - rng.randrange(2), 0), rng.randint(0, index))
            for index in range(block_count)
        ]
        consumed_indices = set(itertools.chain(*self.input_indices))
        self.unconsumed_feature_indices = sorted(set(range(block_count + 1)) - consumed_indices)
        self.output_conv = nn.Conv2d(len(self.unconsumed_feature_indices) * CHANNELS, CHANNELS, 1)

    def forward(self, images):
        features = [self.stem(images)]
        for block, (x_index, y_index) in zip(self.blocks, self.input_indices, strict=True):
            features.append(block(features[x_index], features[y_index]))
        unconsumed_features = [features[index] for index in self.unconsumed_feature_indices]
        return self.output_conv(torch.cat(unconsumed_features, 1)).tanh()


def make_random_fcos(seed, block_count=BLOCK_COUNT):
    anchors = AnchorGenerator(((8,),), (1.0,))
    head = FCOSHead(CHANNELS, num_anchors=1, num_classes=2, num_convs=0)
    no_filtering_options = {"score_thresh": 0, "nms_thresh": 1, "detections_per_img": 1000}
    model = FCOS(
        RandomGraph(seed, block_count),
        num_classes=2,
        min_size=64,
        max_size=128,
        anchor_generator=anchors,
        head=head,
        **no_filtering_options,
    )
    return randomize_weights(model).eval()


def save_random_fcos(directory, seed, block_count):
    path = directory / "model.safetensors"
    nopad.save(nopad.from_torchvision(make_random_fcos(seed, block_count), size_divisible=1), path)
    return path


@pytest.fixture
def load_detector(monkeypatch):
    """Return a function that loads a Detector while NOPAD_BAND_ROWS is `band_rows`."""

    def load_detector(model, band_rows, **options):
        if band_rows is None:
            monkeypatch.delenv("NOPAD_BAND_ROWS", raising=False)
        else:
            monkeypatch.setenv("NOPAD_BAND_ROWS", band_rows)
        return nopad.Detector(model, **options)

    return load_detector


def assert_bitwise_invariant(load_detector, path, images, thread_counts, **options):
    """Compare all band heights and `thread_counts`, with and without batching."""
    detector = load_detector(path, "0", threads=1, **options)
    expected = [detector(image)[0] for image in images]
    assert all(len(result["scores"]) > 0 for result in expected)
    for band_rows, threads in itertools.product(BAND_ROW_SETTINGS, thread_counts):
        detector = load_detector(path, band_rows, threads=threads, **options)
        # A batch may give each thread its own images, but all threads share a single image.
        actual = detector(images) + detector(images[0])
        for result, reference in zip(actual, [*expected, expected[0]], strict=True):
            for key, values in reference.items():
                assert torch.equal(result[key], values), f"{key}, {band_rows=}, {threads=}"


@pytest.mark.parametrize("seed", range(20))
def test_detector_on_random_graph_matches_torch(load_detector, seed):
    reference = make_random_fcos(seed)
    images = make_random_images([(48, 80), (64, 32)])
    expected = detect_unbatched(reference, images)
    band_rows = BAND_ROW_SETTINGS[seed % len(BAND_ROW_SETTINGS)]
    actual = load_detector(nopad.from_torchvision(reference), band_rows)(images)
    assert_same_detections(actual, expected)


@pytest.mark.parametrize("precision", ["exact", "fast", "int8"])
def test_detections_are_bitwise_invariant_to_band_rows_threads_and_batch(
    load_detector, precision, tmp_path
):
    path = save_random_fcos(tmp_path, seed=precision, block_count=len(BLOCK_NAMES))
    # The last two have feature maps of one row and of one column.
    images = make_random_images([(128, 45), (50, 70), (9, 128), (128, 9)])
    assert_bitwise_invariant(load_detector, path, images, (1, 2, 3, 7), precision=precision)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=["uint8", "float32"])
@pytest.mark.parametrize("channel_order", ["rgb", "bgr"])
@pytest.mark.parametrize("transform", ["resize", "letterbox"])
def test_fused_preprocessing_is_bitwise_invariant_to_band_rows(
    load_detector, transform, channel_order, dtype, tmp_path
):
    if transform == "letterbox":
        path = export_tiny_yolo(tmp_path / "model.onnx")
    else:
        path = save_random_fcos(tmp_path, seed=0, block_count=2)
    # Both models reduce the first image, enlarge the second, and keep one of the next two as it is.
    images = make_random_images([(301, 170), (23, 37), (64, 96), (96, 50)])
    if dtype == torch.uint8:
        images = [(255 * image).byte() for image in images]
    options = {"channel_order": channel_order, "score_threshold": 0.01}
    assert_bitwise_invariant(load_detector, path, images, (1, 3), **options)


@pytest.mark.parametrize("band_rows", ["-1", "65536", "1.5", "3 rows", " 3", "auto"])
def test_detector_rejects_invalid_band_rows(load_detector, band_rows):
    message = f"NOPAD_BAND_ROWS must be an integer from 0 to 65535, got {band_rows}"
    with pytest.raises(ValueError, match=re.escape(message)):
        load_detector(None, band_rows)


@pytest.mark.parametrize("band_rows", ["", "65535"])
def test_detector_accepts_empty_and_maximum_band_rows(load_detector, band_rows, tmp_path):
    path, images = save_random_fcos(tmp_path, seed=0, block_count=4), make_random_images([(90, 40)])
    actual, expected = (load_detector(path, setting)(images) for setting in (band_rows, None))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
