"""Small one-stage (dense) detectors, and torchvision's losses for them."""

from functools import partial

import torch
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead
from torchvision.models.detection.ssd import SSD
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from models import RESNETS, randomize_weights

ARCHITECTURES = ("retinanet", "retinanet_v2", "fcos", "ssd")


def make_dense_model(architecture):
    return_layers = {"layer2": "0", "layer3": "1"}
    backbone = BackboneWithFPN(
        RESNETS["basic"](FrozenBatchNorm2d), return_layers, [128, 256], 32, LastLevelP6P7(32, 32)
    )
    kwargs = {"min_size": 120, "max_size": 250, "topk_candidates": 40, "detections_per_img": 30}
    if architecture == "fcos":
        anchors = AnchorGenerator(((8,), (16,), (32,), (64,)), (1.0,))
        model = FCOS(
            backbone,
            num_classes=4,
            anchor_generator=anchors,
            head=FCOSHead(32, num_anchors=1, num_classes=4, num_convs=2),
            **kwargs,
        )
    elif architecture == "ssd":
        del backbone.out_channels
        model = SSD(backbone, DefaultBoxGenerator([[2]] * 4), (128, 96), 4, topk_candidates=40)
    else:
        anchors = AnchorGenerator([(16 << i, 22 << i) for i in range(4)], (0.5, 2.0))
        head = RetinaNetHead(
            32,
            num_anchors=4,
            num_classes=4,
            norm_layer=partial(nn.GroupNorm, 4) if architecture.endswith("v2") else None,
        )
        head.regression_head._loss_type = "giou" if architecture.endswith("v2") else "l1"
        model = RetinaNet(backbone, num_classes=4, anchor_generator=anchors, head=head, **kwargs)
    return randomize_dense_weights(model).eval()


@torch.no_grad()
def randomize_dense_weights(model):
    for name, module in randomize_weights(model).named_modules():
        if name.endswith("bbox_reg") and isinstance(model, FCOS):
            module.bias += 2  # Positive edge distances give non-empty boxes.
        elif name.endswith("bbox_reg"):
            module.weight *= 0.3
    return model


def compute_unbatched_losses(reference, images, targets):
    """Compute each image's losses unbatched, and weight them as torchvision does in a batch."""
    loss_owner = reference if isinstance(reference, SSD) else reference.head
    compute_loss, positive_counts = loss_owner.compute_loss, []

    def count_positives(*arguments):
        positive_counts.append(int((arguments[-1][0] >= 0).sum()))
        return compute_loss(*arguments)

    loss_owner.compute_loss = count_positives
    losses_per_image = [
        reference([image], [target]) for image, target in zip(images, targets, strict=True)
    ]
    del loss_owner.compute_loss
    if isinstance(reference, RetinaNet):
        weights = [1 / len(images)] * len(images)
    else:
        weights = [max(count, 1) / max(sum(positive_counts), 1) for count in positive_counts]
    return {
        key: sum(
            losses[key] * weight for losses, weight in zip(losses_per_image, weights, strict=True)
        )
        for key in losses_per_image[0]
    }
