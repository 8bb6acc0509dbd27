"""Wrappers of torchvision's dense (one-stage) detectors: RetinaNet, FCOS, SSD and SSDlite."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection._utils import BoxCoder, BoxLinearCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD

from nopad import _C
from nopad._batches.head_output import RaggedHeadOutput
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json
from nopad._models.backbone_info import Subgraph
from nopad._models.dense_config import read_config
from nopad._models.dense_losses import compute_custom_losses, find_replaced_losses
from nopad._models.head_reset import PRIOR_BIAS, LabelMap, get_builtin_head, remap_anchor_outputs
from nopad._models.override_checks import is_unpatched, make_module_error
from nopad._models.targets import Target, make_resized_targets
from nopad._models.torchvision_types import OneStage
from nopad._models.wrapped import WrappedModel

_OUTPUT_KEYS = ("cls_logits", "bbox_regression", "bbox_ctrness")  # Only FCOS has centerness.


class DenseModel(WrappedModel):
    family, config_type = "dense", _C.DenseConfig

    head: nn.Module
    anchor_generator: AnchorGenerator | DefaultBoxGenerator
    topk_candidates: int

    def __init__(self, model: OneStage, size_divisible: int | None = None) -> None:
        super().__init__(model, size_divisible)
        # A subclass's `compute_loss` must be called on an instance of that subclass.
        cls = type(model)
        overrides_loss = cls is not self.torchvision_type and not is_unpatched(cls, "compute_loss")
        self.loss_override_class = cls if overrides_loss else None

    def get_stage_types(self) -> dict[str, type]:
        return {"anchor_generator": AnchorGenerator, "box_coder": BoxCoder}

    def _read_config(self) -> Json:
        return read_config(self, self.backbone_info.strides)

    def _trace_heads(self, features: list[ImageBatch]) -> dict[str, Subgraph]:
        subgraph = self._trace_dense_head("head", features)
        if subgraph.trace.output is not None:
            _check_outputs(self.head, subgraph.trace.output)
        return {"head": subgraph}

    def count_classes(self, subgraphs: dict[str, Subgraph]) -> int:
        return int(subgraphs["head"].trace.output["cls_logits"].values_per_anchor)

    def get_anchor_generator(self) -> AnchorGenerator | DefaultBoxGenerator:
        return self.anchor_generator

    def raise_candidate_limits(self, before_nms: int, after_nms: int) -> None:
        self.topk_candidates = max(self.topk_candidates, before_nms)

    def reset_classifier(self, names: Sequence[str], old_labels: LabelMap, old_count: int) -> None:
        if old_labels == list(range(old_count)):
            return
        head = get_builtin_head(self, "head").classification_head
        is_ssd = hasattr(head, "module_list")
        count_attribute, bias = ("num_columns", 0) if is_ssd else ("num_classes", PRIOR_BIAS)
        level_heads = head.module_list if is_ssd else [head.cls_logits]
        for level_head in level_heads:
            layer = level_head[-1] if isinstance(level_head, nn.Sequential) else level_head
            remap_anchor_outputs(layer, old_labels, getattr(head, count_attribute), bias)
        setattr(head, count_attribute, len(old_labels))

    def list_replaced_losses(self) -> list[str]:
        return find_replaced_losses(self)

    def _run_heads(
        self, config: _C.DenseConfig, images: _C.PreparedImages, features: list[ImageBatch]
    ) -> "_DenseHeadOutput":
        return _DenseHeadOutput(self, config, images, features)


class WrappedRetinaNet(DenseModel, RetinaNet):  # type: ignore[misc]
    torchvision_type = RetinaNet


class WrappedFCOS(DenseModel, FCOS):  # type: ignore[misc]
    torchvision_type = FCOS

    def get_stage_types(self) -> dict[str, type]:
        if not getattr(self.box_coder, "normalize_by_size", True):
            raise make_module_error("box_coder", self.box_coder, "normalize_by_size must be True")
        return {"anchor_generator": AnchorGenerator, "box_coder": BoxLinearCoder}


class WrappedSSD(DenseModel, SSD):  # type: ignore[misc]
    torchvision_type = SSD

    def get_stage_types(self) -> dict[str, type]:
        return {"anchor_generator": DefaultBoxGenerator, "box_coder": BoxCoder}


def _check_outputs(head: nn.Module, outputs: object) -> None:
    if not (
        isinstance(outputs, Mapping)
        and outputs.keys() >= {"cls_logits", "bbox_regression"}
        and all(isinstance(outputs[key], RaggedHeadOutput) for key in outputs.keys() & _OUTPUT_KEYS)
    ):
        raise make_module_error(
            "head", head, "expected torchvision's cls_logits and bbox_regression outputs"
        )


class _DenseHeadOutput:
    def __init__(
        self,
        model: DenseModel,
        config: _C.DenseConfig,
        images: _C.PreparedImages,
        features: list[ImageBatch],
    ) -> None:
        outputs = model.graph_runner("head", model.head, features)
        _check_outputs(model.head, outputs)
        self._model, self._config, self._images, self._head_outputs = model, config, images, outputs
        logits, deltas, centerness = (
            outputs[key].levels if key in outputs else () for key in _OUTPUT_KEYS
        )
        self._dense_output = _C.DenseOutput(logits, deltas, centerness, images, config)

    def detect(self) -> _C.DetectionBatch:
        return _C.select_dense_detections(self._dense_output, self._images, self._config)

    def compute_losses(self, gt: _C.Targets, targets: Sequence[Target]) -> dict[str, Tensor]:
        if not find_replaced_losses(self._model):
            return dict(_C.compute_dense_losses(self._dense_output, gt, self._config))
        resized_targets = make_resized_targets(targets, gt)
        return compute_custom_losses(
            self._model, resized_targets, self._head_outputs, self._dense_output
        )
