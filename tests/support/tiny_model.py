"""The R-CNN that the model files in tests/fixtures store. It has nearly every layer type."""

from collections import OrderedDict
from functools import partial

from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, MultiScaleRoIAlign


def make_tiny_model():
    block_config = InvertedResidualConfig(8, 3, 8, 8, True, "HS", 2, 1, 1)
    layers = OrderedDict(
        stem=Conv2dNormActivation(3, 4, stride=2),
        pool=nn.MaxPool2d(3, 2, 1),
        fine=BasicBlock(4, 4, norm_layer=FrozenBatchNorm2d),
        coarse=nn.Sequential(nn.Conv2d(4, 8, 1), InvertedResidual(block_config, FrozenBatchNorm2d)),
    )
    pooler = partial(MultiScaleRoIAlign, ["0", "1"], 3, 2, canonical_scale=56)
    model = FasterRCNN(
        BackboneWithFPN(nn.Sequential(layers), {"fine": "0", "coarse": "1"}, [4, 8], 4),
        min_size=32,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((8,), (16,), (32,)), (0.5, 1.0)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=pooler(),
        box_head=FastRCNNConvFCHead((4, 3, 3), [4], [8], partial(nn.GroupNorm, 2)),
        box_predictor=FastRCNNPredictor(8, num_classes=3),
        box_detections_per_img=8,
    )
    heads = model.roi_heads
    heads.mask_roi_pool, heads.keypoint_roi_pool = pooler(), pooler()
    heads.mask_head, heads.mask_predictor = MaskRCNNHeads(4, [4], 1), MaskRCNNPredictor(4, 4, 3)
    heads.keypoint_head = KeypointRCNNHeads(4, [4])
    heads.keypoint_predictor = KeypointRCNNPredictor(4, 2)
    return model.eval()
