"""Builds the detectors of `nopad train --arch`: torchvision's, and small ResNet-18 variants."""

from functools import partial

import safetensors.torch
import torchvision
from huggingface_hub import hf_hub_download
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, KeypointRCNN, MaskRCNN, ssdlite
from torchvision.models.detection._utils import retrieve_out_channels
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from nopad._models.torchvision_types import TorchvisionModel
from nopad._training.auto_anchor import AnchorConfig

SMALL_MODELS = (
    "fasterrcnn_resnet18_small",
    "maskrcnn_resnet18_small",
    "keypointrcnn_resnet18_small",
    "fcos_resnet18_small",
)
BUILDERS = tuple(torchvision.models.list_models(torchvision.models.detection))


def build_detector(
    name: str,
    class_count: int,
    keypoint_count: int = 17,
    *,
    pretrained: bool,
    anchor_config: AnchorConfig | None = None,
) -> TorchvisionModel:
    """Build a torchvision model.

    `class_count` includes the background. As in torchvision, `pretrained` loads an ImageNet
    backbone and freezes its first stage. All but the v2 models also freeze its batch norms.
    """
    head_sizes = {"num_classes": class_count}
    if "keypoint" in name:
        head_sizes["num_keypoints"] = keypoint_count
    if name in SMALL_MODELS:
        model = _build_small(name, class_count, keypoint_count, anchor_config or AnchorConfig())
    elif pretrained and "resnet" not in name:
        weights = "IMAGENET1K_FEATURES" if "vgg" in name else "IMAGENET1K_V1"
        return torchvision.models.get_model(name, weights_backbone=weights, **head_sizes)
    else:
        model = torchvision.models.get_model(name, weights_backbone=None, **head_sizes)
    if pretrained:
        body = model.backbone.body
        if not name.endswith("_v2"):
            freeze_norms(body)
        file = hf_hub_download(f"timm/{name.split('_')[1]}.a1_in1k", "model.safetensors")
        state = safetensors.torch.load_file(file)
        body.load_state_dict({key: state[key] for key in body.state_dict()})
        for module in (body.conv1, body.bn1, body.layer1):
            module.requires_grad_(False)
    return model


def freeze_norms(parent: nn.Module, eps: float = 1e-5) -> None:
    """Replace each BatchNorm2d under `parent` with a newly initialized FrozenBatchNorm2d."""
    for name, child in parent.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(parent, name, FrozenBatchNorm2d(child.num_features, eps))
        else:
            freeze_norms(child, eps)


def _build_small(
    name: str, class_count: int, keypoint_count: int, anchor_config: AnchorConfig
) -> TorchvisionModel:
    """Build a truncated ResNet-18 with narrow heads, which trains quickly on a CPU."""
    channels, hidden_size = 96, 256
    stage_count = 3 if anchor_config.has_last_stage else 2
    stages = {f"layer{index + 2}": str(index) for index in range(stage_count)}
    body = torchvision.models.resnet18()
    backbone = BackboneWithFPN(body, stages, [128, 256, 512][:stage_count], channels)

    resize_limits = {"min_size": anchor_config.min_sizes, "max_size": anchor_config.max_size}
    if name.startswith("fcos"):
        anchors = AnchorGenerator(((8,), (16,), (32,)), (1.0,))
        head = FCOSHead(channels, num_anchors=1, num_classes=class_count, num_convs=2)
        return FCOS(backbone, class_count, anchor_generator=anchors, head=head, **resize_limits)

    def make_pooler(output_size: int) -> MultiScaleRoIAlign:
        return MultiScaleRoIAlign(["0", "1"], output_size, sampling_ratio=2, canonical_scale=64)

    anchors = AnchorGenerator(anchor_config.anchors_by_level, anchor_config.aspect_ratios)
    kwargs = resize_limits | {
        "rpn_anchor_generator": anchors,
        "rpn_pre_nms_top_n_train": 600,
        "rpn_post_nms_top_n_train": 400,
        "rpn_pre_nms_top_n_test": 400,
        "rpn_post_nms_top_n_test": 150,
        "box_roi_pool": make_pooler(7),
        "box_head": TwoMLPHead(channels * 7 * 7, hidden_size),
        "box_predictor": FastRCNNPredictor(hidden_size, class_count),
        "box_batch_size_per_image": 128,
    }
    if name.startswith("mask"):
        return MaskRCNN(
            backbone,
            mask_roi_pool=make_pooler(14),
            mask_head=MaskRCNNHeads(channels, [channels] * 4, dilation=1),
            mask_predictor=MaskRCNNPredictor(channels, dim_reduced=64, num_classes=class_count),
            **kwargs,
        )
    if name.startswith("keypoint"):
        return KeypointRCNN(
            backbone,
            keypoint_roi_pool=make_pooler(14),
            keypoint_head=KeypointRCNNHeads(channels, [128] * 6),
            keypoint_predictor=KeypointRCNNPredictor(128, keypoint_count),
            **kwargs,
        )
    return FasterRCNN(backbone, **kwargs)


def restore_ssdlite_tail(model: TorchvisionModel) -> None:
    """Restore the channels that torchvision's `reduce_tail` halves without ImageNet weights."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    body = torchvision.models.mobilenet_v3_large(norm_layer=norm)
    model.backbone = ssdlite._mobilenet_extractor(body, trainable_layers=6, norm_layer=norm)
    channels = retrieve_out_channels(model.backbone, model.transform.fixed_size)
    anchor_counts = model.anchor_generator.num_anchors_per_location()
    class_count = model.head.classification_head.num_columns
    model.head = ssdlite.SSDLiteHead(channels, anchor_counts, class_count, norm)
