"""The base class of wrapped torchvision detectors."""

import math
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn
from torchvision.models.detection import transform
from torchvision.ops import boxes

from nopad import _C
from nopad._batches.image_batch import ImageBatch
from nopad._graph import Json
from nopad._models import override_checks
from nopad._models.backbone_info import (
    BackboneInfo,
    Subgraph,
    dry_run,
    make_random_like,
    to_feature_dict,
)
from nopad._models.model import ForwardPass, Model
from nopad._models.override_checks import call_as_instance_of, make_module_error
from nopad._models.rcnn_config import list_optional_heads
from nopad._models.shared_config import describe_transform
from nopad._models.targets import Target, pack_targets
from nopad._models.torchvision_types import TorchvisionModel
from nopad._tracing.replay import TracedModule
from nopad._tracing.runner import GraphRunner
from nopad._tracing.trace import make_meta_examples

_NATIVE_FUNCTIONS = {  # C++ implements these, so a patch would have no effect.
    transform: "_resize_image_and_masks resize_boxes",
    boxes: "batched_nms nms box_iou clip_boxes_to_image remove_small_boxes",
}


class HeadOutput(Protocol):
    """The output of the heads, from which both losses and detections are computed."""

    def detect(self) -> _C.DetectionBatch: ...

    def compute_losses(self, gt: _C.Targets, targets: Sequence[Target]) -> dict[str, Tensor]: ...


class WrappedModel(Model):
    """Runs a torchvision detector's layers, and replaces its stages (transform, NMS, ...) by C++.

    The wrapper has torchvision's submodules, `state_dict` keys and call convention, and reads the
    settings of the stages in every call.
    """

    torchvision_type: ClassVar[type[TorchvisionModel]]

    backbone: nn.Module
    transform: transform.GeneralizedRCNNTransform

    def __init__(self, model: TorchvisionModel, size_divisible: int | None = None) -> None:
        nn.Module.__init__(self)  # This skips torchvision's constructor.
        override_checks.check_methods("the model", model, self.torchvision_type, "compute_loss")
        if type(model).__call__ is not nn.Module.__call__:
            raise make_module_error(
                "the model", model, "an overridden __call__ would not be called"
            )
        for name, value in vars(model).items():
            if name != "_compiled_call_impl":
                vars(self)[name] = copy(value) if isinstance(value, dict | set) else value
        # `to_torchvision` sets this attribute on the copy of a model with size_divisible=1.
        is_unpadded = "grid_anchors" in getattr(self.get_anchor_generator(), "__dict__", ())
        self._size_divisible = 1 if size_divisible is None and is_unpadded else size_divisible
        self.skeleton, self.class_names, self.category_ids = [], None, None
        self.graph_runner, self.backbone_info = GraphRunner(), BackboneInfo()
        self._source_watcher = _SourceWatcher(model)
        self.check_overrides()
        subgraphs = self.trace_subgraphs()
        super().get_config()  # This validates the settings.
        for subgraph in subgraphs.values():
            subgraph.warn_if_untraceable()
        if size_divisible not in (None, 1, default := model.transform.size_divisible):
            warnings.warn(
                f"size_divisible is {size_divisible}, but the model's transform has {default}: "
                f"pass {default} for torchvision's results",
                stacklevel=3,
            )
        for name in ("train", "eval", "state_dict", "load_state_dict"):
            if getattr(type(model), name) is not getattr(nn.Module, name):
                vars(self).setdefault(name, partial(call_as_instance_of, type(model), name, self))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if mode and isinstance(module, TracedModule):
                module.check_trainable()
        return self

    @property
    def size_divisible(self) -> int:
        """Each image is padded to a multiple of this. Defaults to `transform.size_divisible`."""
        default: int = self.transform.size_divisible
        return default if self._size_divisible is None else self._size_divisible

    @size_divisible.setter
    def size_divisible(self, multiple: int | None) -> None:
        self._size_divisible = multiple

    def set_size_divisible(self, multiple: int) -> None:
        self.size_divisible = multiple
        if multiple > 1:
            self.transform.size_divisible = multiple

    def get_min_object_size(self) -> float:
        """Return half the smallest anchor's size, below which the IoU is too low for a match."""
        anchors = [box for level in self._read_config()["levels"] for box in level["anchors"]]
        area = min((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in anchors)
        if self.get_config().requires_fixed_size:  # SSD's anchors are normalized to [0, 1].
            area *= math.prod(self.transform.fixed_size or [self.transform.min_size[-1]] * 2)
        return max(math.sqrt(area) / 2, super().get_min_object_size())

    def uses_exact_strides(self) -> bool:
        """Return whether anchors use the backbone's strides, not image_size // feature_size."""
        return self._size_divisible == 1

    def _prepare_modules(self) -> None:
        self.check_overrides()
        self._source_watcher.warn_if_changed()

    def _make_empty_batch(self) -> ImageBatch:
        device = self.get_first_parameter().device
        return ImageBatch(torch.empty(0, self.backbone_info.in_channels, device=device), [])

    def _run_network(
        self, images: _C.PreparedImages, config: _C.Config, targets: Sequence[Target] | None
    ) -> ForwardPass:
        if targets is not None:
            gt = pack_targets(targets, images, list_optional_heads(self))
        features = to_feature_dict(self.graph_runner("backbone", self.backbone, images.pixels))
        info = self.backbone_info
        if not info.matches(images.pixels, features) and info.is_outdated(self.backbone):
            info.update(self)
            config = self.get_config()
        output = self._run_heads(config, images, list(features.values()))
        losses = {} if targets is None else output.compute_losses(gt, targets)
        return ForwardPass(losses, output.detect)

    @abstractmethod
    def get_stage_types(self) -> dict[str, type]:
        """Return the required type of each torchvision object that C++ replaces, by its path."""

    @abstractmethod
    def count_classes(self, subgraphs: dict[str, Subgraph]) -> int:
        """Return the number of classes, from the result of `trace_subgraphs`."""

    @abstractmethod
    def _read_config(self) -> Json:
        """Return the sections of the config other than the transform."""

    @abstractmethod
    def _trace_heads(self, features: list[ImageBatch]) -> dict[str, Subgraph]: ...

    @abstractmethod
    def _run_heads(
        self, config: Any, images: _C.PreparedImages, features: list[ImageBatch]
    ) -> HeadOutput: ...

    def check_overrides(self) -> None:
        stage_types = {"transform": transform.GeneralizedRCNNTransform, **self.get_stage_types()}
        override_checks.check_stages(self, stage_types)
        override_checks.check_functions(_NATIVE_FUNCTIONS)
        overridable = ("forward", "compute_loss")
        override_checks.check_methods("the model", self, self.torchvision_type, *overridable)

    def copy_settings_from(self, saved: Self) -> None:
        super().copy_settings_from(saved)
        self.size_divisible = saved._size_divisible
        self.transform.size_divisible = saved.transform.size_divisible
        self.backbone_info = saved.backbone_info

    def trace_subgraphs(self) -> dict[str, Subgraph]:
        backbone, features = self.backbone_info.update(self)
        return {"backbone": backbone, **self._trace_heads(features)}

    def _trace_dense_head(self, name: str, features: list[ImageBatch]) -> Subgraph:
        """Trace a head that reads feature maps. Raise ValueError if eager mode fails too."""
        module, examples = self.get_submodule(name), make_meta_examples(features, 2)
        subgraph = Subgraph.from_module(name, module, examples)
        if subgraph.trace.output is None:
            device = self.get_first_parameter().device
            dry_run(
                name, module, [make_random_like(level, device, [(9, 9)] * 2) for level in examples]
            )
        return subgraph

    def get_config(self) -> _C.Config:
        try:
            return super().get_config()
        except ValueError:
            if not self.backbone_info.is_outdated(self.backbone):
                raise
            self.backbone_info.update(self)  # The levels or input channels may have changed.
            return super().get_config()

    def _describe_config(self) -> Json:
        info, is_exact = self.backbone_info, self.uses_exact_strides()
        fractional = [value for stride in info.strides.values() for value in stride if value % 1]
        if fractional and is_exact:
            raise ValueError(f"size_divisible=1 needs integer strides, got {fractional[0]:g}")
        section = describe_transform(self.transform, self.transform.image_std, info.in_channels)
        section["resize_in_training"] = not self.transform._skip_resize  # A torchvision flag.
        section["size_divisible"] = self.size_divisible
        return {"transform": section, "anchors_at_true_strides": is_exact} | self._read_config()


class _SourceWatcher:
    """Detects changes to the original model's attributes and hooks, which the wrapper copied."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model_ref = None if model is None else weakref.ref(model)
        self._snapshot = self._take_snapshot()

    def __reduce__(self) -> tuple[Callable[[], "_SourceWatcher"], tuple[()]]:
        return _SourceWatcher, ()

    def _take_snapshot(self) -> dict[str, object]:
        if self._model_ref is None or (model := self._model_ref()) is None:
            return {}
        snapshot: dict[str, object] = {}
        for name, value in (vars(model) | model._modules).items():
            if name in model._modules or (not name.startswith("_") and name != "training"):
                snapshot[name] = value if isinstance(value, int | float) else id(value)
        hooks = [*model._forward_hooks, *model._forward_pre_hooks, *model._backward_hooks]
        return snapshot | {"hooks": hooks}

    def warn_if_changed(self) -> None:
        snapshot = self._take_snapshot()
        if changed := [name for name in snapshot if self._snapshot.get(name) != snapshot[name]]:
            warnings.warn(
                f"the source model's {changed[0]} was changed after wrapping, which has no effect: "
                "change the wrapped model instead",
                stacklevel=2,
            )
            self._snapshot = snapshot
