"""Converts between an R-CNN's attributes and the JSON config that C++ reads."""

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign

from nopad._graph import Json
from nopad._models import shared_config
from nopad._models.backbone_info import Strides

OPTIONAL_HEADS = ("mask", "keypoint")


def list_optional_heads(model: FasterRCNN) -> list[str]:
    """Return the heads that `model` has besides the box head. A one-stage model has none."""
    roi_heads = getattr(model, "roi_heads", None)
    return [head for head in OPTIONAL_HEADS if getattr(roi_heads, f"has_{head}", lambda: False)()]


def read_config(model: FasterRCNN, strides: Strides) -> Json:
    rpn, roi_heads = model.rpn, model.roi_heads
    anchors = shared_config.get_cell_anchors(rpn.anchor_generator)
    top_n_by_mode = {
        mode: {"before_nms": rpn._pre_nms_top_n[key], "after_nms": rpn._post_nms_top_n[key]}
        for mode, key in (("training", "training"), ("inference", "testing"))
    }
    config = {
        "levels": shared_config.describe_levels("rpn.anchor_generator", anchors, strides),
        "rpn": {**top_n_by_mode, "min_size": rpn.min_size, **_describe_stage(rpn)},
        "box": {
            "pooler": _describe_pooler(roi_heads.box_roi_pool, strides),
            "detections_per_image": roi_heads.detections_per_img,
            **_describe_stage(roi_heads),
        },
    }
    for head in list_optional_heads(model):
        config[f"{head}_pooler"] = _describe_pooler(getattr(roi_heads, f"{head}_roi_pool"), strides)
    return config


def _describe_stage(stage: RegionProposalNetwork | RoIHeads) -> Json:
    """Return the thresholds, the box coder ("coding"), and the matcher and sampler settings."""
    return {
        "nms_threshold": stage.nms_thresh,
        "score_threshold": stage.score_thresh,
        "coding": shared_config.describe_box_coder(stage.box_coder),
        "sampling": {
            "foreground_iou": stage.proposal_matcher.high_threshold,
            "background_iou": stage.proposal_matcher.low_threshold,
            "per_image": stage.fg_bg_sampler.batch_size_per_image,
            "positive_fraction": stage.fg_bg_sampler.positive_fraction,
        },
    }


def get_pooler_strides(pooler: MultiScaleRoIAlign, strides: Strides) -> list[tuple[float, float]]:
    """Return `pooler.strides` if it is set, or else the backbone's strides at the pooled levels."""
    if overrides := getattr(pooler, "strides", None):
        return [(s, s) if isinstance(s, int | float) else (s[0], s[1]) for s in overrides]
    return [stride for name, stride in strides.items() if name in pooler.featmap_names]


def drop_default_strides(model: nn.Module, strides: Strides) -> None:
    """Delete each `pooler.strides` that equals the default, so a new backbone takes effect."""
    for pooler in model.modules():
        if isinstance(pooler, MultiScaleRoIAlign):
            defaults = [stride for name, stride in strides.items() if name in pooler.featmap_names]
            if get_pooler_strides(pooler, strides) == defaults:
                del pooler.strides


def _describe_pooler(pooler: MultiScaleRoIAlign, strides: Strides) -> Json:
    return {
        # torchvision's builders list feature maps that their backbones do not have.
        "levels": [name for name in strides if name in pooler.featmap_names],
        "strides": get_pooler_strides(pooler, strides),
        "output_size": list(pooler.output_size),
        "sampling_ratio": pooler.sampling_ratio,
        "canonical_scale": pooler.canonical_scale,
        "canonical_level": pooler.canonical_level,
    }


def build_model(config: Json, layers: dict[str, nn.Module]) -> FasterRCNN:
    """Build the model that `config` describes. `layers` maps qualified names to submodules."""
    rpn, box = config["rpn"], config["box"]
    vars(layers["backbone"]).setdefault("out_channels", None)  # The constructor requires it.
    model = FasterRCNN(
        layers["backbone"],
        rpn_anchor_generator=layers["rpn.anchor_generator"],
        rpn_head=layers["rpn.head"],
        rpn_pre_nms_top_n_train=rpn["training"]["before_nms"],
        rpn_post_nms_top_n_train=rpn["training"]["after_nms"],
        rpn_pre_nms_top_n_test=rpn["inference"]["before_nms"],
        rpn_post_nms_top_n_test=rpn["inference"]["after_nms"],
        box_roi_pool=_build_pooler(box["pooler"]),
        box_head=layers["roi_heads.box_head"],
        box_predictor=layers["roi_heads.box_predictor"],
        box_detections_per_img=box["detections_per_image"],
    )
    model.transform = shared_config.build_transform(config)
    for head in OPTIONAL_HEADS:
        if f"{head}_pooler" in config:
            setattr(model.roi_heads, f"{head}_roi_pool", _build_pooler(config[f"{head}_pooler"]))
        for name in (f"{head}_head", f"{head}_predictor"):
            setattr(model.roi_heads, name, layers.get(f"roi_heads.{name}"))
    anchors = [torch.tensor(level["anchors"]) for level in config["levels"]]
    model.rpn.anchor_generator.cell_anchors, model.rpn.min_size = anchors, rpn["min_size"]
    _configure_stage(model.rpn, rpn)
    _configure_stage(model.roi_heads, box)
    return model


def _configure_stage(stage: RegionProposalNetwork | RoIHeads, config: Json) -> None:
    sampling = config["sampling"]
    stage.nms_thresh = config["nms_threshold"]
    stage.score_thresh = config["score_threshold"]
    stage.box_coder = shared_config.build_box_coder(config["coding"])
    thresholds = sampling["foreground_iou"], sampling["background_iou"]
    stage.proposal_matcher = Matcher(*thresholds, stage.proposal_matcher.allow_low_quality_matches)
    stage.fg_bg_sampler = BalancedPositiveNegativeSampler(
        sampling["per_image"], sampling["positive_fraction"]
    )


def _build_pooler(config: Json) -> MultiScaleRoIAlign:
    keys = ("output_size", "sampling_ratio", "canonical_scale", "canonical_level")
    pooler = MultiScaleRoIAlign(config["levels"], **{key: config[key] for key in keys})
    pooler.strides = config["strides"]
    return pooler
