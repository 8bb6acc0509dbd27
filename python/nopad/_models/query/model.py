"""A transformers detector that runs without padding."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from torch import Tensor, nn

from nopad import _C
from nopad._batches.functions import to_channels_first
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json
from nopad._models.backbone_info import Subgraph, dry_run, make_random_like
from nopad._models.head_reset import LabelMap
from nopad._models.model import ForwardPass, Model, TrainingDefaults
from nopad._models.query import architectures
from nopad._models.query.architectures import ARCHITECTURES, get_architecture_name
from nopad._models.query.forward import ForwardContext, Outputs, from_dense, to_dense
from nopad._models.query.head_reset import reset_class_layers
from nopad._models.query.library import import_transformers, read_checkpoint
from nopad._models.query.losses import compute_losses, has_custom_loss, make_labels
from nopad._models.query.processor_config import ProcessorSettings, read_processor
from nopad._models.query.rf_detr import fix_window_partition, run_rf_detr
from nopad._models.targets import Target, pack_targets
from nopad._tracing.adapters import install_adapters
from nopad._tracing.runner import GraphRunner

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel

_TRACE_SIZE = 640


def from_transformers(
    source: "PreTrainedModel",
    processor: "BaseImageProcessor",
    min_size: int | Sequence[int] | None = None,
    max_size: int | None = None,
) -> "QueryModel":
    """Wrap a detector that docs/transformers.md lists, sharing its parameters.

    Images are resized as by `processor`. With `min_size` or `max_size`, they keep their aspect
    ratios. If `min_size` is a list, training samples a size per image; inference uses the last.
    """
    import_transformers()
    multiple = ARCHITECTURES[get_architecture_name(source)].get_size_multiple(source.config)
    channels = getattr(source.config.backbone_config, "num_channels", 3)
    return QueryModel(source, read_processor(processor, channels, multiple, min_size, max_size))


def load_transformers_model(name: str) -> "QueryModel":
    source, processor = read_checkpoint(name)
    try:
        return from_transformers(source, processor)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


class QueryModel(Model):
    """Wraps the query-based (DETR-style) model `source`, and shares its submodules."""

    family, config_type, first_label = "query", _C.QueryConfig, 0
    has_unused_parameters = True  # Some parameters get no gradient if a batch has no objects.
    backbone_prefixes = (
        "model.backbone.model.",
        "model.backbone.backbone.",
        "model.backbone.conv_encoder.",
    )

    source: "PreTrainedModel"
    transform: ProcessorSettings

    def __init__(self, source: "PreTrainedModel", transform: ProcessorSettings) -> None:
        super().__init__()
        # The two models share `_modules`, so replacing a submodule in one affects both.
        vars(self).update(source=source, _modules=source._modules, training=source.training)
        self.architecture_name = get_architecture_name(source)
        architecture, config = ARCHITECTURES[self.architecture_name], source.config
        self.transform, self.score_threshold = transform, 0.0
        self.detections_per_img = architecture.detection_limit or config.num_queries
        self.class_names = [config.id2label[label] for label in sorted(config.id2label)]
        self.category_ids, self.skeleton, self.graph_runner = None, [], GraphRunner()
        architectures.check_config(source)
        self.get_config()  # This validates the settings.
        is_square = transform.fixed_size and len(set(transform.fixed_size)) == 1
        if architecture.run is run_rf_detr and fix_window_partition(source) and not is_square:
            warnings.warn(
                "transformers scrambles RF-DETR's windows on images that are not square. nopad "
                "has patched this model, so a copy that transformers loads will differ",
                stacklevel=3,
            )
        self.trace_network().warn_if_untraceable()

    def train(self, mode: bool = True) -> Self:
        self.source.training = mode
        return super().train(mode)

    def _prepare_modules(self) -> None:
        architectures.check_overrides(self.source)
        install_adapters(self.source)

    def _run_network(
        self, images: _C.PreparedImages, config: _C.QueryConfig, targets: Sequence[Target] | None
    ) -> ForwardPass:
        source, labels = self.source, None
        if targets is not None:
            labels = make_labels(pack_targets(targets, images), images, source)
        context = ForwardContext(labels, self.graph_runner)
        outputs = ARCHITECTURES[self.architecture_name].run(source, images.pixels, context)
        losses = {} if labels is None else compute_losses(source, outputs, labels)
        return ForwardPass(losses, partial(self._postprocess, outputs, images, config))

    def _postprocess(
        self, outputs: Outputs, images: _C.PreparedImages, config: _C.QueryConfig
    ) -> _C.DetectionBatch:
        # Skip the denoising queries, and the extra query groups that RF-DETR has in training.
        start = outputs.denoising_count
        stop = self.source.config.num_queries if self.architecture_name.startswith("Rf") else None
        logits, boxes = (
            to_channels_first(from_dense(to_dense(queries)[:, start:stop].detach()))
            for queries in (outputs.logits, outputs.boxes)
        )
        return _C.select_query_detections(logits, boxes, images, config)

    def _describe_config(self) -> Json:
        head = {
            "score_threshold": self.score_threshold,
            "detections_per_image": self.detections_per_img,
            "has_softmax": ARCHITECTURES[self.architecture_name].has_softmax,
        }
        return {"transform": self.transform.to_config(), "head": head}

    def reset_classifier(self, names: Sequence[str], old_labels: LabelMap, old_count: int) -> None:
        reset_class_layers(self.source, names, old_labels)

    def set_size_divisible(self, multiple: int) -> None:
        raise ValueError("a transformer detector pads no images: drop --size-divisible")

    def get_training_defaults(self) -> TrainingDefaults:
        """Return the hyperparameters with which DETR was trained."""
        return TrainingDefaults(
            weight_decay=1e-4,
            backbone_lr_scale=0.1,
            max_grad_norm=0.1,
            size_multiple=self.transform.size_multiple,
            antialias=self.transform.antialias,
        )

    def get_min_object_size(self) -> float:
        # DETR and Table Transformer, which use a softmax, attend to one feature map at stride 32.
        is_single_scale = ARCHITECTURES[self.architecture_name].has_softmax
        return 16 if is_single_scale else super().get_min_object_size()

    def get_query_count(self) -> int:
        return int(self.source.config.num_queries)

    def list_replaced_losses(self) -> list[str]:
        return ["source.loss_function"] if has_custom_loss(self.source) else []

    def trace_network(self) -> Subgraph:
        """Trace the network. Raise ValueError if it cannot even run eagerly on a ragged batch."""
        architectures.check_overrides(self.source)
        transform, weight = self.transform, self.get_first_parameter()
        size = _C.compute_resized_size((1, 1), _TRACE_SIZE, _TRACE_SIZE, transform.size_multiple)
        height, width = transform.fixed_size[::-1] if transform.fixed_size else size
        values = weight.new_empty(2 * height * width, len(transform.image_mean), device="meta")
        example = ImageBatch(values, [(height, width)] * 2)
        subgraph = Subgraph.from_module("", _Network(self.source), example)
        if subgraph.trace.output is None:
            dry_run("", subgraph.module, make_random_like(example, weight.device))
        return subgraph


class _Network(nn.Module):
    """Maps pixels to each query's logits and box, and has the `state_dict` keys of `source`."""

    source: "PreTrainedModel"

    def __init__(self, source: "PreTrainedModel") -> None:
        super().__init__()
        vars(self).update(source=source, _modules=source._modules)

    def forward(self, pixels: ImageBatch | Tensor) -> dict[str, ImageBatch | Tensor]:
        if isinstance(pixels, Tensor):  # `save` checks the trace against transformers' forward.
            output = self.source(pixels)
            return {"logits": output.logits.mT[..., None], "boxes": output.pred_boxes.mT[..., None]}
        architecture = ARCHITECTURES[get_architecture_name(self.source)]
        outputs = architecture.run(self.source, pixels, ForwardContext())
        logits, boxes = to_channels_first(outputs.logits), to_channels_first(outputs.boxes)
        return {"logits": logits, "boxes": boxes}
