"""Small torchvision detectors with custom backbones, saved as tests/fixtures/version_2_*."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign, SqueezeExcitation, StochasticDepth


class Backbone(nn.Module):
    out_channels = 4

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.SiLU())
        self.depthwise, self.gate = nn.Conv2d(4, 4, 3, 1, 1, groups=4), SqueezeExcitation(4, 2)
        self.norm, self.mix = nn.LayerNorm(4), nn.Linear(4, 4)
        self.skip, self.fuse = StochasticDepth(0.1, "row"), nn.Conv2d(6, 4, 1)

    def forward(self, images):
        features = F.avg_pool2d(self.stem(images), 2)
        branch = self.norm(self.gate(self.depthwise(features)).permute(0, 2, 3, 1))
        features = features + self.skip(F.gelu(self.mix(branch)).permute(0, 3, 1, 2))
        coarse = F.max_pool2d(features[:, :2], 2)
        coarse = F.interpolate(coarse, features.shape[-2:], mode="bilinear")
        return self.fuse(torch.cat([features, coarse], 1))


def make_traced_model(family):
    """Return an FCOS if `family` is "dense", and otherwise a Faster R-CNN."""
    size_limits = {"min_size": 64, "max_size": 128}
    if family == "dense":
        head = FCOSHead(4, num_anchors=1, num_classes=3, num_convs=0)
        anchors = AnchorGenerator(((4,),), (1.0,))
        return FCOS(
            Backbone(),
            num_classes=3,
            anchor_generator=anchors,
            head=head,
            topk_candidates=20,
            **size_limits,
        ).eval()
    return FasterRCNN(
        Backbone(),
        rpn_anchor_generator=AnchorGenerator(((16, 24),), (1.0,)),
        rpn_post_nms_top_n_test=8,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=2, sampling_ratio=2),
        box_head=nn.Sequential(TwoMLPHead(16, 8), nn.Tanh()),
        box_predictor=FastRCNNPredictor(8, num_classes=3),
        **size_limits,
    ).eval()


class PatchBackbone(nn.Module):
    """Returns feature maps at strides 14 and 28. Its stochastic depth calls torch.rand directly."""

    out_channels = 4

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 4, 14, 14), nn.BatchNorm2d(4)

    def forward(self, images):
        features = self.norm(self.stem(images))
        drop_path_scale = 1
        if self.training:
            drop_path_scale = (0.8 + torch.rand(features.shape[0], 1, 1, 1)).floor() / 0.8
        features = features + features.tanh() * drop_path_scale
        return {"0": features, "1": F.max_pool2d(features, 2)}


def make_stride_14_model():
    return FasterRCNN(
        PatchBackbone(),
        rpn_anchor_generator=AnchorGenerator(((32,), (64,)), (1.0,)),
        rpn_post_nms_top_n_test=8,
        box_roi_pool=MultiScaleRoIAlign(
            ["0", "1"], output_size=2, sampling_ratio=2, canonical_scale=28
        ),
        box_head=TwoMLPHead(16, 8),
        box_predictor=FastRCNNPredictor(8, num_classes=3),
        min_size=112,
        max_size=256,
    ).eval()
