"""Faster, Mask and Keypoint R-CNN."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN, roi_heads, transform
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign, box_iou, poolers

from nopad import _C
from nopad._batches.box_batch import BoxBatch
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json
from nopad._models.backbone_info import Subgraph
from nopad._models.head_reset import LabelMap, get_builtin_head, remap_outputs
from nopad._models.override_checks import check_functions, make_module_error
from nopad._models.rcnn_config import list_optional_heads, read_config
from nopad._models.rcnn_forward import RcnnForward
from nopad._models.rcnn_losses import find_replaced_losses
from nopad._models.wrapped import WrappedModel
from nopad._tracing.trace import make_meta_examples

_STAGE_TYPES = {
    "rpn": RegionProposalNetwork,
    "rpn.anchor_generator": AnchorGenerator,
    "roi_heads": roi_heads.RoIHeads,
    "rpn.box_coder": BoxCoder,
    "rpn.proposal_matcher": Matcher,
    "rpn.fg_bg_sampler": BalancedPositiveNegativeSampler,
    "roi_heads.box_coder": BoxCoder,
    "roi_heads.proposal_matcher": Matcher,
    "roi_heads.fg_bg_sampler": BalancedPositiveNegativeSampler,
}
_NATIVE_FUNCTIONS = {  # C++ implements these for each head, so a patch would have no effect.
    "box": {poolers: "roi_align _multiscale_roi_align _setup_scales _infer_scale initLevelMapper"},
    "mask": {
        roi_heads: "maskrcnn_inference paste_mask_in_image expand_masks expand_boxes",
        transform: "paste_masks_in_image",
    },
    "keypoint": {
        roi_heads: "keypointrcnn_inference heatmaps_to_keypoints",
        transform: "resize_keypoints",
    },
}


class RCNN(WrappedModel):
    """A torchvision R-CNN that runs without padding. `from_torchvision` and `load` create one.

    An instance is also a `FasterRCNN`, and a `MaskRCNN` or `KeypointRCNN` if it has that head. With
    `compact_masks`, results have `box_masks` [boxes, 1, M, M], cropped to each box, not `masks`.
    """

    family, config_type, torchvision_type = "rcnn", _C.RcnnConfig, FasterRCNN

    rpn: RegionProposalNetwork
    roi_heads: roi_heads.RoIHeads

    def __init__(self, model: FasterRCNN, size_divisible: int | None = None) -> None:
        if not isinstance(model, GeneralizedRCNN) or isinstance(model, WrappedModel):
            raise make_module_error("the model", model, "expected one of torchvision's detectors")
        if type(self) is RCNN:
            self.__class__ = _WRAPPER_BY_HEADS[tuple(list_optional_heads(model))]
        super().__init__(model, size_divisible)

    def _list_heads(self) -> list[str]:
        return ["box", *list_optional_heads(self)]

    def get_stage_types(self) -> dict[str, type]:
        pooler_names = (f"roi_heads.{head}_roi_pool" for head in self._list_heads())
        return _STAGE_TYPES | dict.fromkeys(pooler_names, MultiScaleRoIAlign)

    def check_overrides(self) -> None:
        super().check_overrides()
        for head in self._list_heads():
            check_functions(_NATIVE_FUNCTIONS[head])
        for name, stage in (("rpn", self.rpn), ("roi_heads", self.roi_heads)):
            if stage.box_similarity is not box_iou:
                raise make_module_error(name, stage, "box_similarity must be torchvision's box_iou")
            if stage.proposal_matcher.allow_low_quality_matches != (expected := name == "rpn"):
                raise make_module_error(
                    name, stage, f"allow_low_quality_matches must be {expected}"
                )

    def copy_settings_from(self, saved: Self) -> None:
        super().copy_settings_from(saved)
        for name in (f"{head}_roi_pool" for head in self._list_heads()):
            strides = getattr(getattr(saved.roi_heads, name), "strides", None)
            getattr(self.roi_heads, name).strides = strides

    def _read_config(self) -> Json:
        return read_config(self, self.backbone_info.strides)

    def _trace_heads(self, features: list[ImageBatch]) -> dict[str, Subgraph]:
        subgraphs = {"rpn.head": self._trace_dense_head("rpn.head", features)}
        levels = dict(zip(self.backbone_info.strides, features, strict=True))
        for head in self._list_heads():
            pooler = getattr(self.roi_heads, f"{head}_roi_pool")
            pooled_levels = (levels[name] for name in levels if name in pooler.featmap_names)
            level = next(pooled_levels, features[0])
            example = level.values.new_empty(2, level.shape[1], *pooler.output_size, device="meta")
            for name in (f"roi_heads.{head}_head", f"roi_heads.{head}_predictor"):
                subgraphs[name] = Subgraph.from_module(name, self.get_submodule(name), example)
                if subgraphs[name].trace.error_message or name.endswith("predictor"):
                    break
                example = make_meta_examples(subgraphs[name].trace.output, 2)
        return subgraphs

    def count_classes(self, subgraphs: dict[str, Subgraph]) -> int:
        return int(subgraphs["roi_heads.box_predictor"].trace.output[0].shape[-1])

    def get_anchor_generator(self) -> AnchorGenerator:
        return self.rpn.anchor_generator

    @property
    def detection_limit(self) -> int:
        return int(self.roi_heads.detections_per_img)

    @detection_limit.setter
    def detection_limit(self, count: int) -> None:
        self.roi_heads.detections_per_img = count

    def raise_candidate_limits(self, before_nms: int, after_nms: int) -> None:
        for mode in ("training", "testing"):
            self.rpn._pre_nms_top_n[mode] = max(self.rpn._pre_nms_top_n[mode], before_nms)
            self.rpn._post_nms_top_n[mode] = max(self.rpn._post_nms_top_n[mode], after_nms)

    def reset_classifier(self, names: Sequence[str], old_labels: LabelMap, old_count: int) -> None:
        if old_labels == list(range(old_count)):
            return
        predictor = get_builtin_head(self, "roi_heads.box_predictor")
        remap_outputs(predictor.cls_score, old_labels, std=0.01)
        remap_outputs(predictor.bbox_pred, old_labels, std=0.001, rows_per_class=4)
        if self.roi_heads.has_mask():
            predictor = get_builtin_head(self, "roi_heads.mask_predictor")
            remap_outputs(predictor[-1], old_labels, std=0.01)

    def reset_keypoint_predictor(self, count: int) -> None:
        layer = get_builtin_head(self, "roi_heads.keypoint_predictor").kps_score_lowres
        self.roi_heads.keypoint_predictor = KeypointRCNNPredictor(layer.in_channels, count)

    def list_replaced_losses(self) -> list[str]:
        return [name for names in find_replaced_losses(self).values() for name in names]

    def _run_heads(
        self, config: _C.RcnnConfig, images: _C.PreparedImages, features: list[ImageBatch]
    ) -> RcnnForward:
        return RcnnForward(self, config, images, features)

    def generate_sampler_keys(self, *candidates: BoxBatch) -> Tensor:
        """Return a random key per box, image by image. The fg/bg sampler sorts boxes by key."""
        count = sum(len(boxes.values) for boxes in candidates)
        return torch.rand(count, device=candidates[0].device)


class WrappedFasterRCNN(RCNN, FasterRCNN):  # type: ignore[misc]
    pass


class WrappedMaskRCNN(RCNN, MaskRCNN):  # type: ignore[misc]
    torchvision_type = MaskRCNN


class WrappedKeypointRCNN(RCNN, KeypointRCNN):  # type: ignore[misc]
    torchvision_type = KeypointRCNN


class WrappedMaskAndKeypointRCNN(WrappedMaskRCNN, KeypointRCNN):  # type: ignore[misc]
    pass


_WRAPPER_BY_HEADS: dict[tuple[str, ...], type[RCNN]] = {
    (): WrappedFasterRCNN,
    ("mask",): WrappedMaskRCNN,
    ("keypoint",): WrappedKeypointRCNN,
    ("mask", "keypoint"): WrappedMaskAndKeypointRCNN,
}
