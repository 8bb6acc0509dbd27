"""Small torchvision detectors, and torchvision's results at a batch size of 1."""

from copy import deepcopy

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from roi_inputs import make_random_boxes

SIZES = [(97, 131), (150, 83), (64, 64), (41, 200)]

KEYPOINT_COUNT = 5

RESNETS = {
    "basic": lambda norm: ResNet(BasicBlock, [2, 1, 1, 1], norm_layer=norm),
    "bottleneck": lambda norm: ResNet(
        Bottleneck, [1, 2, 1, 1], width_per_group=16, norm_layer=norm
    ),
    "resnext": lambda norm: ResNet(
        Bottleneck, [1, 1, 1, 1], groups=4, width_per_group=4, norm_layer=norm
    ),
}


def make_small_rcnn(
    resnet="basic", norm=FrozenBatchNorm2d, stages=(1, 2, 3, 4), fpn=None, heads=(), **kwargs
):
    """Return a 4-class R-CNN. `stages` are the ResNet stages that feed the FPN, `fpn` holds
    keyword arguments of BackboneWithFPN, and `heads` may contain "mask" and "keypoint"."""
    body, fpn_channels = RESNETS[resnet](norm), 24
    stage_channels = [body.fc.in_features >> (4 - stage) for stage in stages]
    return_layers = {f"layer{stage}": str(index) for index, stage in enumerate(stages)}
    backbone = BackboneWithFPN(body, return_layers, stage_channels, fpn_channels, **(fpn or {}))
    level_count = len(backbone.eval()(torch.zeros(1, 3, 32, 32)))
    defaults = {
        "min_size": 120,
        "max_size": 250,
        "rpn_anchor_generator": AnchorGenerator(
            [(12 << i,) for i in range(level_count)], (0.5, 1.0, 2.0)
        ),
        "rpn_pre_nms_top_n_test": 100,
        "rpn_post_nms_top_n_test": 40,
        "rpn_pre_nms_top_n_train": 200,
        "rpn_post_nms_top_n_train": 100,
        "rpn_batch_size_per_image": 32,
        "box_roi_pool": MultiScaleRoIAlign(
            list(return_layers.values()), output_size=(5, 4), sampling_ratio=2, canonical_scale=56
        ),
        "box_head": TwoMLPHead(fpn_channels * 5 * 4, 40),
        "box_predictor": FastRCNNPredictor(40, num_classes=4),
        "box_batch_size_per_image": 24,
        "box_detections_per_img": 25,
    }
    model = FasterRCNN(backbone, **defaults | kwargs)
    roi_heads = model.roi_heads
    for head in heads:
        pooler = MultiScaleRoIAlign(
            list(return_layers.values()), output_size=6, sampling_ratio=2, canonical_scale=56
        )
        setattr(roi_heads, f"{head}_roi_pool", pooler)
    if "mask" in heads:
        roi_heads.mask_head = MaskRCNNHeads(fpn_channels, [16, 16], 1)
        roi_heads.mask_predictor = MaskRCNNPredictor(16, 8, 4)
    if "keypoint" in heads:
        roi_heads.keypoint_head = KeypointRCNNHeads(fpn_channels, [16, 16])
        roi_heads.keypoint_predictor = KeypointRCNNPredictor(16, KEYPOINT_COUNT)
    return randomize_weights(model).eval()


@torch.no_grad()
def randomize_weights(model):
    """Replace the default initialization, whose nearly tied scores make the ranking unstable."""
    for name, module in model.named_modules():
        if isinstance(module, FrozenBatchNorm2d | nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1)
            module.running_var.uniform_(0.8, 1.5)
            module.bias.normal_(std=0.1)
            module.running_mean.normal_(std=0.1)
        elif isinstance(module, nn.Conv2d | nn.Linear):
            head_gain = 0.3 if "bbox_pred" in name else 1
            gain = 1.3 if "body" in name else head_gain
            module.weight.normal_(std=gain / module.weight[0].numel() ** 0.5)
            if module.bias is not None:
                module.bias.normal_(std=0.1)
    return model


def make_random_images(sizes=SIZES, dtype=torch.float32):
    return [torch.rand(3, *size, dtype=dtype) for size in sizes]


def make_random_targets(images, box_counts):
    """Return targets with masks and keypoints, which a model without those heads must ignore."""
    targets = []
    for image, count in zip(images, box_counts, strict=True):
        boxes = make_random_boxes(count, *image.shape[1:], overhang=0, min_size=8).to(image.dtype)
        corners, sizes = boxes[:, None, :2], (boxes[:, 2:] - boxes[:, :2])[:, None]
        points = corners + sizes * (torch.rand(count, KEYPOINT_COUNT, 2) * 1.2 - 0.1)
        targets.append(
            {
                "boxes": boxes,
                "labels": torch.randint(1, 4, (count,)),
                "masks": (torch.rand(count, *image.shape[1:]) < 0.5).byte(),
                "keypoints": torch.cat(
                    [points, torch.randint(3, (count, KEYPOINT_COUNT, 1))], 2
                ).float(),
            }
        )
    return targets


def make_reference_model(model, size_divisible, strides=(4, 8, 16, 32, 64, 128)):
    """Copy `model`. If `size_divisible` is 1, disable its padding and make it use `strides`."""
    model = deepcopy(model)
    if size_divisible == 32:
        return model
    model.transform.size_divisible = 1
    anchor_generator = model.rpn.anchor_generator
    strides, grid_anchors = strides[: len(anchor_generator.sizes)], anchor_generator.grid_anchors
    anchor_generator.grid_anchors = lambda grid_sizes, _: grid_anchors(
        grid_sizes, [[torch.tensor(s)] * 2 for s in strides]
    )
    for pooler in model.roi_heads.children():
        if isinstance(pooler, MultiScaleRoIAlign):
            pooled_strides = strides[: min(len(pooler.featmap_names), len(strides) - 1)]
            pooler.scales = [1 / stride for stride in pooled_strides]
            min_level, max_level = (
                stride.bit_length() - 1 for stride in (pooled_strides[0], pooled_strides[-1])
            )
            pooler.map_levels = LevelMapper(
                min_level, max_level, pooler.canonical_scale, pooler.canonical_level
            )
    return model


@torch.no_grad()
def detect_unbatched(reference, images):
    return [reference([image])[0] for image in images]


def assert_same_detections(actual, expected):
    """Compare boxes within 0.05 px and scores within 1e-3. Near ties may be in any order."""
    assert [len(result["scores"]) for result in actual] == [len(x["scores"]) for x in expected]
    assert any(len(result["scores"]) for result in expected)
    for result, reference in zip(actual, expected, strict=True):
        is_from_gpu = result["scores"].is_cuda
        result = {key: value.detach().cpu() for key, value in result.items()}
        assert (result["scores"].diff() <= 0).all()
        is_match = (
            ((result["boxes"][:, None] - reference["boxes"]).abs().amax(2) <= 0.05)
            & ((result["scores"][:, None] - reference["scores"]).abs() <= 1e-3)
            & (result["labels"][:, None] == reference["labels"])
        )
        assert all(is_match.any(0))
        assert all(is_match.any(1))
        assert result.keys() == reference.keys()
        if len(is_match):
            order = is_match.byte().argmax(0)
            result = {key: value[order] for key, value in result.items()}
            if is_from_gpu and "keypoints" in reference:
                result["keypoints"] = resolve_peak_ties(result["keypoints"], reference["keypoints"])
            assert_same_masks_and_keypoints(result, reference)


def resolve_peak_ties(points, reference):
    """Replace up to 1% of `points` by `reference`: a GPU may break a tie of heatmap peaks
    differently. The caller still compares the scores, which verifies that the peaks were tied."""
    is_different = (points - reference)[..., :2].abs().amax(-1, keepdim=True) > 0.05
    assert is_different.sum() <= 1 + is_different.numel() // 100
    return torch.where(is_different, reference, points)


def assert_same_masks_and_keypoints(actual, reference):
    for key, tolerance in (("masks", 1e-3), ("keypoints", 0.05), ("keypoints_scores", 1e-3)):
        if key in reference:
            torch.testing.assert_close(actual[key], reference[key], atol=tolerance, rtol=0)
