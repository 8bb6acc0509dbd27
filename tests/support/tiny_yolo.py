"""A small detector with the head of YOLOv8, and helpers that export modules to ONNX."""

import math
import warnings

import onnx
import torch
import torch.nn.functional as F
from torch import nn

IMAGE_SIZE, CLASS_NAMES, DFL_BINS = 96, ["square", "disc"], 4
EXTRA_CHANNELS = {"detect": 0, "segment": 4, "pose": 6, "obb": 1}


def make_conv_block(*shape, **options):
    return nn.Sequential(nn.Conv2d(*shape, **options), nn.SiLU())


class TinyYolo(nn.Module):
    """`edit` modifies the output, as users sometimes do before an export."""

    def __init__(self, task="detect", edit=lambda output: output):
        super().__init__()
        torch.manual_seed(0)
        self.task, self.edit = task, edit
        self.stem, self.downsample = make_conv_block(12, 8, 4, 4), make_conv_block(8, 8, 3, 2, 1)
        self.bottleneck, self.qkv, self.fuse = (
            make_conv_block(4, 4, 3, 1, 1),
            nn.Conv2d(8, 16, 1),
            make_conv_block(20, 8, 1),
        )
        channel_counts = filter(None, (4 * DFL_BINS, len(CLASS_NAMES), EXTRA_CHANNELS[task]))
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(8, count, 1) for _ in range(2)) for count in channel_counts
        )
        self.prototypes = nn.Sequential(
            nn.ConvTranspose2d(8, 4, 2, 2), nn.SiLU(), nn.Conv2d(4, 4, 1)
        )
        for conv in (module for module in self.modules() if isinstance(module, nn.Conv2d)):
            nn.init.normal_(conv.weight, std=2 / conv.weight[0].numel() ** 0.5)
        self.prototypes[2].weight.data *= 8  # Makes the mask logits as large as trained ones.
        for conv in self.heads[1]:
            conv.weight.data /= 3
            nn.init.constant_(conv.bias, -1.5)

    def compute_levels(self, images):
        images = 2 * images - 1
        phases = [images[..., y::2, x::2] for x in (0, 1) for y in (0, 1)]
        fine = self.stem(torch.cat(phases, 1))
        coarse = self.downsample(fine)
        query, key, value = self.qkv(coarse).view(len(images), 2, 8, -1).split([2, 2, 4], 2)
        weights = (query.transpose(2, 3) @ key / 2).softmax(3)
        coarse = coarse + (value @ weights.transpose(2, 3)).view_as(coarse)
        first, second = fine.chunk(2, 1)
        branches = [
            first,
            second,
            second + self.bottleneck(second),
            F.interpolate(coarse, scale_factor=2.0),
        ]
        return self.fuse(torch.cat(branches, 1)), coarse

    def forward(self, images):
        levels = self.compute_levels(images)
        distances, scores, *extras = (
            torch.cat(
                [conv(level).flatten(2) for conv, level in zip(convs, levels, strict=True)], 2
            )
            for convs in self.heads
        )
        sizes = [(int(level.shape[2]), int(level.shape[3])) for level in levels]
        cells = (
            torch.cat([torch.cartesian_prod(*map(torch.arange, size)) for size in sizes]).flip(1).T
        )
        cells = torch.tensor(cells.tolist(), dtype=torch.float32)
        cell_strides = [8.0] * math.prod(sizes[0]) + [16.0] * math.prod(sizes[1])
        strides = torch.tensor(cell_strides)
        bins = distances.view(len(images), 4, DFL_BINS, -1).softmax(2)
        top_left, bottom_right = (bins * torch.arange(DFL_BINS)[:, None]).sum(2).chunk(2, 1)
        x, y = ((bottom_right - top_left) / 2).chunk(2, 1)
        if self.task == "obb":
            cosine, sine = extras[0].cos(), extras[0].sin()
            x, y = x * cosine - y * sine, x * sine + y * cosine
        if self.task == "pose":
            offsets, visibility = extras[0].view(len(images), 2, 3, -1).split(2, 2)
            extras = [
                torch.cat([(2 * offsets + cells) * strides, visibility.sigmoid()], 2).flatten(1, 2)
            ]
        boxes = (
            torch.cat([torch.cat([x, y], 1) + cells + 0.5, top_left + bottom_right], 1) * strides
        )
        output = self.edit(torch.cat([boxes, scores.sigmoid(), *extras], 1))
        return (output, self.prototypes(levels[0])) if self.task == "segment" else output


def export_onnx(module, file, example, *, dynamic=False, opset=17, metadata=None):
    axes = {"images": {0: "n", 2: "h", 3: "w"}} if dynamic else None
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["images"], "dynamic_axes": axes, "opset_version": opset}
        torch.onnx.export(module.eval(), (example,), file, dynamo=False, **options)
    model = onnx.load(file)
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, file)
    return file


def export_tiny_yolo(file, task="detect", **options):
    metadata = {"names": str(dict(enumerate(CLASS_NAMES))), "stride": "32", "task": task}
    return export_onnx(
        TinyYolo(task, **options), file, torch.rand(1, 3, IMAGE_SIZE, IMAGE_SIZE), metadata=metadata
    )
