"""Converts between a one-stage model's attributes and the JSON config that C++ reads."""

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection._utils import BoxCoder, BoxLinearCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD

from nopad._graph import Json
from nopad._models import shared_config
from nopad._models.backbone_info import Strides
from nopad._models.shared_config import build_box_coder, describe_box_coder, get_cell_anchors
from nopad._models.torchvision_types import OneStage

_ARCHITECTURES = {"retinanet": RetinaNet, "fcos": FCOS, "ssd": SSD}


def get_architecture(model: OneStage) -> str:
    return next(name for name, cls in _ARCHITECTURES.items() if isinstance(model, cls))


def read_config(model: OneStage, strides: Strides) -> Json:
    """Return the config. Key "coding" is the box coder, and "candidates" the pre-NMS top-k."""
    architecture, generator = get_architecture(model), model.anchor_generator
    anchors = _get_ssd_anchors(generator) if architecture == "ssd" else get_cell_anchors(generator)
    coder = BoxCoder((1, 1, 1, 1)) if architecture == "fcos" else model.box_coder
    matcher = getattr(model, "proposal_matcher", None)
    regression_head = getattr(model.head, "regression_head", model.head)
    return {
        "kind": architecture,
        "levels": shared_config.describe_levels("anchor_generator", anchors, strides),
        "head": {
            "score_threshold": model.score_thresh,
            "nms_threshold": model.nms_thresh,
            "detections_per_image": model.detections_per_img,
            "candidates": model.topk_candidates,
            "coding": describe_box_coder(coder),
            "foreground_iou": getattr(matcher, "high_threshold", 0.5),
            "background_iou": getattr(matcher, "low_threshold", 0.4),
            "box_loss": getattr(regression_head, "_loss_type", "l1"),
            "centre_radius": getattr(model, "center_sampling_radius", 0),
            "negatives_per_positive": getattr(model, "neg_to_pos_ratio", 0),
            "steps": list(getattr(generator, "steps", None) or []),
        },
    }


def _get_ssd_anchors(generator: DefaultBoxGenerator) -> list[Tensor]:
    sizes = (pairs.clamp(0, 1) if generator.clip else pairs for pairs in generator._wh_pairs)
    return [torch.cat([-pairs, pairs], 1) / 2 for pairs in sizes]


def build_model(config: Json, layers: dict[str, nn.Module]) -> OneStage:
    """Build the model that `config` describes. `layers` maps qualified names to submodules."""
    architecture, head = config["kind"], config["head"]
    generator: AnchorGenerator | DefaultBoxGenerator = layers["anchor_generator"]
    anchors = [torch.tensor(level["anchors"]) for level in config["levels"]]
    kwargs = {name: layers[name] for name in ("backbone", "anchor_generator", "head")} | {
        "num_classes": None,
        "score_thresh": head["score_threshold"],
        "nms_thresh": head["nms_threshold"],
        "detections_per_img": head["detections_per_image"],
        "topk_candidates": head["candidates"],
    }
    if architecture == "ssd":
        generator._wh_pairs = [boxes[:, 2:] * 2 for boxes in anchors]
        model = SSD(size=(1, 1), iou_thresh=head["foreground_iou"], **kwargs)
        model.neg_to_pos_ratio = head["negatives_per_positive"]
    else:
        generator.cell_anchors = anchors
        vars(layers["backbone"]).setdefault("out_channels", None)  # The constructors require it.
        if architecture == "fcos":
            model = FCOS(center_sampling_radius=head["centre_radius"], **kwargs)
            model.head.box_coder = BoxLinearCoder()
        else:
            foreground_iou, background_iou = head["foreground_iou"], head["background_iou"]
            model = RetinaNet(fg_iou_thresh=foreground_iou, bg_iou_thresh=background_iou, **kwargs)
            regression_head = getattr(model.head, "regression_head", model.head)
            regression_head.box_coder = build_box_coder(head["coding"])
            regression_head._loss_type = head["box_loss"]
    if architecture != "fcos":
        model.box_coder = build_box_coder(head["coding"])
    model.transform = shared_config.build_transform(config)
    return model
