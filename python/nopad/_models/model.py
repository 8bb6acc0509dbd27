"""The base class of trainable models. Each family of architectures has a subclass.

The families are "rcnn", "dense" (one-stage), "query" (DETR-style) and "yolo".
"""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from nopad import _C
from nopad._batches.image_batch import ImageBatch, to_image_batch
from nopad._graph import Json
from nopad._models.arena import acquire_arena, release_arena
from nopad._models.head_reset import LabelMap
from nopad._models.shared_config import ResizeSettings
from nopad._models.targets import Images, Target

# In pixels. A smaller object may contain no cell center of a feature map with a stride of 8.
MIN_OBJECT_SIZE = 8


@dataclass(frozen=True)
class TrainingDefaults:
    """A model's values for the fields of `TrainConfig` that the user's options leave unset."""

    lr: float = 1e-4
    backbone_lr_scale: float = 1
    weight_decay: float = 0.05
    max_grad_norm: float = 10
    batch_size: int = 4
    augment: tuple[str, ...] = ("flip", "crop", "colour")
    freeze: list[str] | None = None
    letterbox_size: list[int] | None = None
    has_static_shape: bool = False
    size_multiple: int = 1
    antialias: bool = False


class ForwardPass(NamedTuple):
    """The result of running a network once. Post-processing runs only if `detect` is called."""

    losses: dict[str, Tensor]  # empty without targets
    detect: Callable[[], _C.DetectionBatch]


class Model(nn.Module, ABC):
    """A trainable detector with torchvision's call convention."""

    family: ClassVar[str]  # the architecture group, as model files store it
    config_type: ClassVar[type[_C.Config]]
    first_label: ClassVar[int] = 1  # 0 if the family has no background class
    has_unused_parameters: ClassVar[bool] = False  # for DDP's `find_unused_parameters`
    backbone_prefixes: ClassVar[tuple[str, ...]] = ("backbone.body.",)  # for `backbone_lr_scale`
    needs_image_cache: ClassVar[bool] = False  # True if decoding would limit the training speed

    transform: ResizeSettings
    skeleton: list[list[int]]
    class_names: list[str] | None
    category_ids: list[int | str] | None
    detections_per_img: int  # the default storage of `detection_limit`

    tile: int | None = None  # in eval mode, larger images are split into tiles of this size
    compact_masks: bool | None = None  # return box-sized masks; None means only with `tile`
    white: float | None = None  # the pixel value that maps to 1.0 in high-bit-depth images
    attribution: Mapping[str, str] = {}  # metadata to preserve, such as an ONNX file's license
    _has_resized_inputs = False

    # Shapes depend on the data at every stage, so there is no graph worth compiling.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, images: Images, targets: Sequence[Target] | None = None, *, return_both: bool = False
    ) -> Any:
        """Return a dict of losses in training mode, or else a dict of detections for each image.

        With `return_both`, return (losses, detections) from one forward pass, in either mode.
        """
        self._prepare_modules()
        config, batch = self.get_config(), to_image_batch(images)
        weight = self.get_first_parameter()
        needs_losses = self.training or return_both
        if needs_losses and targets is None:
            raise ValueError("training or return_both needs targets; call model.eval() to detect")
        if not batch.sizes:
            if not needs_losses:
                return []
            batch = self._make_empty_batch()
        if batch.device != weight.device:
            raise ValueError(
                f"images are on device {batch.device} but the model is on {weight.device}"
            )
        compact_masks = bool(self.tile) if self.compact_masks is None else self.compact_masks
        if self.tile and not needs_losses:
            with torch.no_grad():
                return _C.detect_in_tiles(batch, config, weight.dtype, compact_masks, self._detect)
        if self.training:
            self._warn_if_larger_than_tile(batch.sizes)
            if batch.device.type == "cpu":
                acquire_arena(self)
        prepared = _C.PreparedImages(batch, config, self.training, weight.dtype)
        losses, detect = self._run_network(prepared, config, targets if needs_losses else None)
        if not needs_losses:
            return detect().split(prepared, compact_masks)
        if not return_both:
            return losses
        with torch.no_grad():
            return losses, detect().split(prepared, compact_masks)

    def train(self, mode: bool = True) -> Self:
        if not mode:
            release_arena(self)
        return super().train(mode)

    @contextmanager
    def use_resized_inputs(self) -> Iterator[None]:
        """Make `forward` skip resizing in training mode, because the data loader resizes."""
        self._has_resized_inputs = True
        try:
            yield
        finally:
            del self._has_resized_inputs

    def serialize_config(self) -> str:
        """Return the current settings of C++ pre-processing, post-processing and losses as JSON."""
        config = self._describe_config()
        for name, value in (("tile", self.tile), ("white", self.white)):
            if value:
                config["transform"][name] = value
        if self._has_resized_inputs:
            config["transform"]["resize_in_training"] = False
        return json.dumps(config, default=lambda scalar: scalar.item())

    def get_config(self) -> _C.Config:
        """Return the parsed config, or raise ValueError if an attribute has an invalid value."""
        parse: Callable[[str], _C.Config] = self.config_type
        return _parse_config(parse, self.serialize_config())

    def get_first_parameter(self) -> Tensor:
        """Return a tensor that has the model's device and dtype."""
        return next(self.parameters())

    @property
    def detection_limit(self) -> int:
        """The maximum number of detections per image."""
        return self.detections_per_img

    @detection_limit.setter
    def detection_limit(self, count: int) -> None:
        self.detections_per_img = count

    def request_detections(self, count: int) -> None:
        """Set `detection_limit`, and raise the top-k limits before and after NMS to match."""
        if count > self.detection_limit:
            self.raise_candidate_limits(min(4 * count, _C.MAX_BOXES), min(2 * count, _C.MAX_BOXES))
        self.detection_limit = count

    def raise_candidate_limits(self, before_nms: int, after_nms: int) -> None:
        """Raise the candidate top-k limits to at least these values, if the model has any."""

    def set_resize_limits(self, min_size: Sequence[int] | None, max_size: int | None) -> None:
        """Override the resize limits as `Detector`'s options do, and clear `fixed_size`."""
        if not min_size and max_size is None:
            return
        if self.get_config().requires_fixed_size:
            raise ValueError("SSD has a fixed size: drop --min-size and --max-size")
        transform = self.transform
        if min_size:
            transform.min_size = tuple(min_size)
            transform.max_size = _C.compute_default_max_size(max(min_size), transform.max_size)
        if max_size is not None:
            transform.max_size = max_size
        transform.fixed_size = None

    def copy_settings_from(self, saved: Self) -> None:
        """Copy the settings that a checkpoint stores and a newly wrapped model may lack."""
        for name in ("min_size", "max_size", "fixed_size"):
            setattr(self.transform, name, getattr(saved.transform, name))
        self.tile, self.white = saved.tile, saved.white

    def get_training_defaults(self) -> TrainingDefaults:
        return TrainingDefaults()

    def get_anchor_generator(self) -> nn.Module | None:
        return None

    def get_min_object_size(self) -> float:
        """Return the size in resized pixels under which an object is unlikely to be detected."""
        return MIN_OBJECT_SIZE

    def get_query_count(self) -> int | None:
        return None

    def list_replaced_losses(self) -> list[str]:
        """Return the names of the loss functions that the user has replaced."""
        return []

    def reset_keypoint_predictor(self, count: int) -> None:
        """Replace the keypoint predictor by an untrained one for `count` keypoints."""
        raise NotImplementedError(f"a {self.family} model has no trainable keypoint head")

    @abstractmethod
    def reset_classifier(self, names: Sequence[str], old_labels: LabelMap, old_count: int) -> None:
        """Resize the class predictors, so that label i has the weights of `old_labels[i]`."""

    @abstractmethod
    def set_size_divisible(self, multiple: int) -> None:
        """Apply --size-divisible, or raise ValueError if the family has no such setting."""

    @abstractmethod
    def _describe_config(self) -> Json:
        """Return the config as a dict. `serialize_config` adds the keys "tile" and "white"."""

    @abstractmethod
    def _run_network(
        self, images: _C.PreparedImages, config: Any, targets: Sequence[Target] | None
    ) -> ForwardPass:
        """Run the layers, and the losses if there are `targets`. `config` is a `config_type`."""

    def _prepare_modules(self) -> None:
        """Check, before each forward pass, for user changes to the submodules."""

    def _make_empty_batch(self) -> ImageBatch:
        """Return a batch of zero images, or raise ValueError if its loss is undefined."""
        raise ValueError("a loss needs at least one image")

    def _detect(self, images: _C.PreparedImages) -> _C.DetectionBatch:
        return self._run_network(images, self.get_config(), None).detect()

    def _warn_if_larger_than_tile(self, sizes: Sequence[tuple[int, int]]) -> None:
        longest_side = max(map(max, sizes), default=0)
        if not self.tile or self._has_resized_inputs or longest_side <= self.tile:
            return
        if self._describe_config()["transform"]["resize_in_training"]:
            warnings.warn(
                "the model detects in tiles, but trains on entire images at a smaller scale: crop "
                f"the training images to {self.tile} x {self.tile}, or set model.tile to None",
                stacklevel=2,
            )


# Users may change a module attribute at any time, so each forward pass serializes the config.
# The JSON text is the cache key, and C++ parses and validates it only after a change.
@lru_cache(maxsize=16)
def _parse_config(parse: Callable[[str], _C.Config], text: str) -> _C.Config:
    return parse(text)


def require_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            "expected a model from nopad.from_torchvision or from_transformers, or from "
            f"nopad.load, got {type(model).__name__}"
        )
    return model
