"""A trainable YOLO model that detects axis-aligned boxes.

In the config, "fits_in" is the letterbox size, and "canvas_size" a static export's input size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self, cast

import torch
from torch import Tensor, nn

from nopad import _C
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json
from nopad._models.head_reset import LabelMap, remap_anchor_outputs
from nopad._models.model import ForwardPass, Model, TrainingDefaults
from nopad._models.targets import Target, pack_targets
from nopad._models.yolo.network import build_trainable_network

_UNTRAINABLE_TASKS = {"mask": "masks", "keypoints": "keypoints", "angle": "oriented boxes"}
# "classes" is the class logits, and "extras" the outputs for masks, keypoints or angles.
_OUTPUT_NAMES = ("boxes", "classes", "objectness", "extras")
_EXAMPLE_GRID_SIZE = 20  # The coarsest feature map's height and width during shape inference.
_PRIOR_BIAS = -6.0  # A new class's initial logit, in a head without an objectness output.


@dataclass
class _ResizeSettings:
    min_size: tuple[int, ...]
    max_size: int
    image_mean: list[float]
    fixed_size: tuple[int, ...] | None = None


class YoloModel(Model):
    """A YOLO model with convolutions in `backbone`, `neck` and `predictors`, in ONNX order."""

    family, config_type, first_label = "yolo", _C.YoloConfig, 0
    backbone_prefixes, needs_image_cache = ("backbone.", "neck."), True

    def __init__(self, config: Json, graph: Json, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        if task := _UNTRAINABLE_TASKS.get(config["extra"]):
            raise ValueError(f"a YOLO that predicts {task} runs in Detector, but cannot be trained")
        network = build_trainable_network(graph, tensors)
        groups = {name: nn.ModuleList(layers) for name, layers in network.layers.items()}
        self.backbone = nn.ModuleDict({name: groups[name] for name in ("stem", "stages")})
        self.neck, self.predictors = groups["neck"], groups["predictors"]
        self.constants = nn.Module()
        for index, tensor in enumerate(network.constants):
            self.constants.register_buffer(str(index), tensor)
        self.graph_json, self.class_layers = network.graph_json, network.class_layers
        self._output_names, self._file_config = network.output_names, config
        resize, head = config["transform"], config["head"]
        min_sizes = tuple(resize["min_sizes"])
        self.transform = _ResizeSettings(min_sizes, resize["max_size"], resize["mean"])
        self.score_threshold, self.nms_threshold = head["score_threshold"], head["nms_threshold"]
        self.detections_per_img = head["detections_per_image"]
        self.class_names, self.category_ids, self.skeleton = None, None, []

    def _run_network(
        self, images: _C.PreparedImages, config: _C.YoloConfig, targets: Sequence[Target] | None
    ) -> ForwardPass:
        gt = None if targets is None else pack_targets(targets, images)
        output = _C.YoloOutput(*self._run_graph(images.pixels))
        losses = {} if gt is None else dict(_C.compute_yolo_losses(output, gt, images, config))
        detect = partial(_C.postprocess_yolo_output, output, images, config)
        return ForwardPass(losses, torch.no_grad()(detect))

    def _run_graph(self, pixels: ImageBatch) -> list[list[ImageBatch]]:
        """Return the head's feature maps, indexed by [position in `_OUTPUT_NAMES`][level]."""
        state, transform = self.state_dict(keep_vars=True), self._file_config["transform"]
        example_side = _EXAMPLE_GRID_SIZE * transform["size_divisible"]
        size = tuple(transform.get("canvas_size", (example_side, example_side)))
        shapes = tuple((key, tensor.shape) for key, tensor in state.items())
        program = _compile_graph(self.graph_json, shapes, pixels.values.shape[1], size)
        outputs = program([pixels], [state[key] for key in program.weight_keys()])
        levels: dict[str, list[ImageBatch]] = {name: [] for name in _OUTPUT_NAMES}
        for name, output in zip(self._output_names, outputs, strict=True):
            levels[name].append(cast(ImageBatch, output))
        return list(levels.values())

    def set_resize_limits(self, min_size: Sequence[int] | None, max_size: int | None) -> None:
        """Override the resize limits, and drop the letterbox size even if they are unchanged."""
        if not min_size and max_size is None:
            return
        if self.get_config().requires_fixed_size:
            raise ValueError("this export has a fixed input size: drop --min-size and --max-size")
        transform = dict(self._file_config["transform"])
        if max_size is not None:  # `Detector` rounds up in the same way.
            max_size += -max_size % transform.get("max_size_multiple", 1)
        super().set_resize_limits(min_size, max_size)
        transform.pop("fits_in", None)
        self._file_config = self._file_config | {"transform": transform}

    def copy_settings_from(self, saved: Self) -> None:
        super().copy_settings_from(saved)
        self._file_config = saved._file_config

    def get_min_object_size(self) -> float:
        return float(min(level["stride"][0] for level in self._file_config["levels"]))

    def _describe_config(self) -> Json:
        stored = self._file_config["transform"]
        sizes = {"min_sizes": list(self.transform.min_size), "max_size": self.transform.max_size}
        transform = {key: value for key, value in stored.items() if key not in ("tile", "white")}
        if any(stored[key] != value for key, value in sizes.items()):
            transform.pop("fits_in", None)
        transform |= sizes | {"resize_in_training": True}
        head = self._file_config["head"] | {
            "score_threshold": self.score_threshold,
            "nms_threshold": self.nms_threshold,
            "detections_per_image": self.detections_per_img,
        }
        return self._file_config | {"transform": transform, "head": head}

    def count_classes(self) -> int:
        return len(self.class_layers[0].weight) // len(self._file_config["levels"][0]["anchors"])

    def reset_classifier(self, names: Sequence[str], old_labels: LabelMap, old_count: int) -> None:
        if old_labels == list(range(old_count)):
            return
        bias = 0 if "objectness" in self._output_names else _PRIOR_BIAS
        for layer in self.class_layers:
            remap_anchor_outputs(layer, old_labels, old_count, bias)

    def set_size_divisible(self, multiple: int) -> None:
        raise ValueError("a YOLO pads images to its stride: drop --size-divisible")

    def get_training_defaults(self) -> TrainingDefaults:
        transform = self._describe_config()["transform"]
        has_static_shape = "canvas_size" in transform
        return TrainingDefaults(
            lr=2e-3,
            backbone_lr_scale=0.1,
            batch_size=8,
            freeze=["stem"] if self.backbone["stem"] else None,
            augment=("flip", "colour") if has_static_shape else ("flip", "colour", "scale"),
            letterbox_size=transform.get("fits_in"),
            has_static_shape=has_static_shape,
        )


@lru_cache(maxsize=8)
def _compile_graph(
    graph: str, shapes: tuple[tuple[str, torch.Size], ...], channels: int, size: tuple[int, int]
) -> _C.Program:
    example = ImageBatch(torch.empty(math.prod(size), channels, device="meta"), [size])
    weights = {key: torch.empty(shape, device="meta") for key, shape in shapes}
    return _C.Program(graph, [example], weights)
