"""The models, images and targets of the end-to-end benchmarks."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import box_convert

import nopad

Sizes = Sequence[tuple[int, int]]

REFERENCE_BATCH = [(480, 640), (640, 427), (427, 640), (375, 500)]
RESNET = "fasterrcnn_resnet50_fpn"
MOBILENET = "fasterrcnn_mobilenet_v3_large_fpn"
RETINANET = "retinanet_resnet50_fpn"


def make_images(sizes: Sizes) -> list[Tensor]:
    """Return sample photographs as float images, stretched to `sizes`."""
    import skimage  # a GPU machine may lack it

    images = []
    for name, size in zip(cycle(("astronaut", "coffee", "cat", "rocket")), sizes):
        batch = torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
        images.append(F.interpolate(batch, size, mode="bilinear")[0].contiguous())
    return images


def make_uint8_images(sizes: Sizes) -> list[Tensor]:
    return [(image * 255).round().byte() for image in make_images(sizes)]


def make_targets(sizes: Sizes) -> list[dict[str, Tensor]]:
    """Return seven random boxes per image, which is COCO's average."""
    generator, targets = torch.Generator().manual_seed(0), []
    for height, width in sizes:
        corners, box_sizes = (
            torch.rand(2, 7, 2, generator=generator) * torch.tensor([width, height]) / 2
        )
        labels = torch.randint(1, 91, (7,), generator=generator)
        targets.append(
            {"boxes": torch.cat([corners, corners + box_sizes + 8], 1), "labels": labels}
        )
    return targets


def to_transformers_labels(
    targets: Sequence[dict[str, Tensor]], sizes: Sequence[Sequence[int]]
) -> list[dict[str, Tensor]]:
    """Convert torchvision's `targets` to transformers' labels, with normalized cxcywh boxes."""
    labels = []
    for target, (height, width) in zip(targets, sizes, strict=True):
        normalized = target["boxes"] / target["boxes"].new_tensor([width, height] * 2)
        boxes = box_convert(normalized, "xyxy", "cxcywh")
        labels.append({"class_labels": target["labels"], "boxes": boxes})
    return labels


def group_images(images: Sequence[Tensor], batching: str) -> list[list[int]]:
    """Return the image indices of each forward call, for `batching` padded, grouped or loop."""
    groups: dict[object, list[int]] = {}
    for index, image in enumerate(images):
        key = {"loop": index, "grouped": image.shape[1] > image.shape[2]}.get(batching)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def build_untrained_model(name: str) -> Any:
    """Build a model in fine-tuning configuration: frozen norms and three trainable stages."""
    detection = torchvision.models.detection
    if name == RESNET:
        backbone = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, trainable_layers=3
        )
        return detection.FasterRCNN(backbone, 91).eval()
    model = torchvision.models.get_model(name, weights_backbone=None)
    freeze_batch_norm_2d(model.backbone.body)
    first_trainable_stage = "7" if name == MOBILENET else "layer2"
    for stage, module in model.backbone.body.items():
        if stage == first_trainable_stage:
            break
        module.requires_grad_(False)
    return model.eval()


def _calibrate_norms(body: nn.Module, image: Tensor) -> None:
    """Set the norms' statistics from `image`, so that random layers' activations do not vanish."""

    def set_statistics(norm: Any, inputs: tuple[Tensor]) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.fill_(inputs[0].var((0, 2, 3)).mean())
        norm.bias.fill_(1)

    norms = [module for module in body.modules() if hasattr(module, "running_var")]
    hooks = [norm.register_forward_pre_hook(set_statistics) for norm in norms]
    body(image[None] * 4 - 2)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def write_weights(directory: Path, name: str = RESNET) -> None:
    """Write weights.pth and model.safetensors, with random heads scaled like trained ones.

    Every image then gets the full 1,000 proposals and 100 detections (300 for RetinaNet).
    ResNet-50 has ImageNet weights, and MobileNetV3 has random weights.
    """
    # The import is local, since releases.py imports this module with other builds of nopad.
    from nopad._training.architectures import build_detector

    model = build_untrained_model(name)
    if name == MOBILENET:
        _calibrate_norms(model.backbone.body, make_images(REFERENCE_BATCH[:1])[0])
    else:
        model.load_state_dict(build_detector(name, 91, pretrained=True).state_dict())
    if name == RETINANET:
        scores, boxes = model.head.classification_head, model.head.regression_head
        scores.cls_logits.bias.fill_(-6)
        target_stds = {scores.cls_logits: 0.8, boxes.bbox_reg: 0.2}
    else:
        rpn, box = model.rpn.head, model.roi_heads.box_predictor
        target_stds = {rpn.cls_logits: 2, rpn.bbox_pred: 0.2, box.cls_score: 1.5, box.bbox_pred: 1}

    def rescale_weight(layer: Any, inputs: tuple[Tensor]) -> None:
        if layer in target_stds:
            layer.weight *= target_stds.pop(layer) / layer.forward(*inputs).std()

    hooks = [layer.register_forward_pre_hook(rescale_weight) for layer in target_stds]
    model(make_images(REFERENCE_BATCH[:1]))
    for hook in hooks:
        hook.remove()
    torch.save((name, model.state_dict()), directory / "weights.pth")
    # The default size_divisible is torchvision's, so the results are comparable.
    nopad.save(nopad.from_torchvision(model), directory / "model.safetensors")


def load_model(directory: Path) -> Any:
    name, weights = torch.load(directory / "weights.pth")
    model: nn.Module = build_untrained_model(name)
    model.load_state_dict(weights)
    return model


def resize_like_rcnn(image: Tensor) -> Tensor:
    resized: Tensor = GeneralizedRCNNTransform(800, 1333, [], []).eval().resize(image)[0]
    return resized


def write_onnx(directory: Path) -> None:
    model = load_model(directory)
    # Callers resize, since the exported resize computes sizes in float32 and can be a pixel off.
    model.transform.resize = lambda image, target: (image, target)
    # torch.export fails on this model, so it needs the TorchScript exporter.
    torch.onnx.export(
        model,
        (make_images([(800, 1066)]),),
        directory / "model.onnx",
        dynamo=False,
        opset_version=16,
        input_names=["image"],
        output_names=["boxes", "labels", "scores"],
        dynamic_axes={"image": [1, 2], "boxes": [0], "labels": [0], "scores": [0]},
    )
