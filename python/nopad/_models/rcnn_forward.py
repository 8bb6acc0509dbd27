"""An R-CNN's forward pass after the backbone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torchvision.models.detection import FasterRCNN

from nopad import _C
from nopad._batches.box_batch import BoxBatch
from nopad._batches.image_batch import ImageBatch
from nopad._models.rcnn_losses import CustomLosses, find_replaced_losses
from nopad._models.targets import Target


class RcnnForward:
    def __init__(
        self,
        model: FasterRCNN,
        config: _C.RcnnConfig,
        images: _C.PreparedImages,
        features: list[ImageBatch],
    ) -> None:
        self._model, self._config, self._images, self._features = model, config, images, features
        self._replaced_losses = find_replaced_losses(model)
        graph = model.graph_runner.get_graph("rpn.head", model.rpn.head, features)
        self._rpn_head_layers = None
        if graph and not self._replaced_losses["rpn"]:
            self._rpn_head_layers = _C.match_standard_rpn_head(graph.program, graph.weights)
        if self._rpn_head_layers:
            # The loss recomputes torchvision's RPNHead at the sampled anchors, so this pass needs
            # no gradient. Detach instead of no_grad, where autocast would cache detached weights.
            graph = replace(graph, weights=[weight.detach() for weight in graph.weights])
            features = [level.detach() for level in features]
        objectness, deltas = (graph or model.rpn.head)(features)
        self._rpn_output = _C.RpnOutput(objectness, deltas, images, config)

    def detect(self) -> _C.DetectionBatch:
        config, images = self._config, self._images
        proposals = _C.select_proposals(self._rpn_output, images, config, False)  # Inference.
        logits, deltas = self._run_roi_head("box", proposals)
        detections = _C.select_detections(logits, deltas, proposals, images, config)
        if config.mask_pooler:
            _C.add_masks(detections, self._run_roi_head("mask", detections.boxes))
        if config.keypoint_pooler:
            _C.add_keypoints(detections, self._run_roi_head("keypoint", detections.boxes))
        return detections

    def compute_losses(self, gt: _C.Targets, targets: Sequence[Target]) -> dict[str, Tensor]:
        config, images, replaced = self._config, self._images, self._replaced_losses
        custom_losses, losses = CustomLosses(self._model, gt, targets), {}
        proposals = _C.select_proposals(self._rpn_output, images, config, True)  # Training.
        if replaced["rpn"]:
            rpn_losses = custom_losses.compute_rpn_losses(self._rpn_output)
        else:
            rpn_losses = self._compute_rpn_losses(gt)
        sampling_keys = self._model.generate_sampler_keys(proposals, gt.boxes)
        sample = _C.ProposalSample(proposals, gt, sampling_keys, config)
        logits, deltas = self._run_roi_head("box", sample.boxes)
        if replaced["box"]:
            box_losses = custom_losses.compute_box_losses(logits, deltas, sample)
        else:
            box_losses = _C.compute_box_losses(logits, deltas, sample, gt, config)
        losses["loss_classifier"], losses["loss_box_reg"] = box_losses
        if config.mask_pooler:
            logits = self._run_roi_head("mask", sample.positive_boxes)
            if replaced["mask"]:
                losses["loss_mask"] = custom_losses.compute_mask_loss(logits, sample, images)
            else:
                losses["loss_mask"] = _C.compute_mask_loss(logits, sample, gt, images)
        if config.keypoint_pooler:
            logits = self._run_roi_head("keypoint", sample.positive_boxes)
            if replaced["keypoint"]:
                losses["loss_keypoint"] = custom_losses.compute_keypoint_loss(logits, sample)
            else:
                losses["loss_keypoint"] = _C.compute_keypoint_loss(logits, sample, gt)
        losses["loss_objectness"], losses["loss_rpn_box_reg"] = rpn_losses
        return losses

    def _compute_rpn_losses(self, gt: _C.Targets) -> tuple[Tensor, Tensor]:
        output, layers = self._rpn_output, self._rpn_head_layers
        sampling_keys = self._model.generate_sampler_keys(output.anchors)
        sample = _C.AnchorSample(output, gt, sampling_keys, self._config)
        if layers:
            predictions = _C.AnchorPredictions.recompute(output, sample, self._features, layers)
        else:
            predictions = _C.AnchorPredictions.gather(output, sample)
        return _C.compute_rpn_losses(predictions, sample, self._config)

    def _run_roi_head(self, head: str, boxes: BoxBatch) -> Any:
        pooler = getattr(self._config, f"{head}_pooler")
        output = _C.pool_boxes(self._features, boxes, pooler)
        for name in (f"roi_heads.{head}_head", f"roi_heads.{head}_predictor"):
            output = self._model.graph_runner(name, self._model.get_submodule(name), output)
        return output
