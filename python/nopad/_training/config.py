"""The resolved settings of a training run."""

import math
from dataclasses import dataclass, field

from nopad import _C
from nopad._data.labels import Id


@dataclass(frozen=True)
class TrainConfig:
    """`TrainOptions` with the defaults of the model and the data applied.

    These fields determine the trained weights, so a resumed run must reproduce them. checkpoint.py
    maps them to their stored keys.
    """

    epochs: int
    batch_size: int
    batch_pixels: int | None
    lr: float
    weight_decay: float
    schedule: str
    warm_up: int | None  # in steps; None selects the default of `compute_lr`
    min_size: list[int]
    max_size: int
    augment: list[str]
    precision: str
    seed: int
    tile: int | None = None  # the side of the square tiles that large images are split into
    ema: float | None = None  # the decay of the moving average of the weights
    freeze: list[str] | None = None
    has_transform: bool = False  # whether the user passed a `transform` to `nopad.train`

    # The following fields come from the model.
    fixed_size: list[int] | None = None  # [height, width]
    letterbox_size: list[int] | None = None  # [height, width]; overrides min_size and max_size
    has_static_shape: bool = False  # whether the model rejects images over `letterbox_size`
    size_multiple: int = 1  # the data loader rounds resized sizes to a multiple of this
    antialias: bool = False
    has_batch_norm: bool = False
    backbone_lr_scale: float = 1
    max_grad_norm: float = 10
    replaced_losses: list[str] = field(default_factory=list)  # the losses that the user overrides
    detections_per_image: int = 0
    white: float | None = None  # the pixel value that maps to 1.0 in images over 8 bits
    size_divisible: int = 1  # the model's attribute of that name, which --size-divisible sets

    # The following fields record where the initial model came from.
    arch: str | None = None
    weights: str | None = None  # None only if a version 1 checkpoint did not record it
    weights_digest: str | None = None
    backbone: str | None = None

    # The following fields identify the data and the processes.
    class_names: list[str] = field(default_factory=list)
    category_ids: list[Id] = field(default_factory=list)
    box_digest: str = ""
    mask_keypoint_digest: str = ""
    validation_digest: str | None = None
    process_count: int = 1
    thread_count: int = 1

    # True for a run that predates the automatic validation split, and keeps the old defaults.
    has_legacy_defaults: bool = False

    def compute_resized_size(
        self, size: tuple[int, int], short_side: int, scale: float = 1
    ) -> tuple[int, int]:
        """Return the size to which the model resizes an image of `size`, times `scale`."""
        if self.fixed_size:
            return self.fixed_size[0], self.fixed_size[1]
        long_side = self.max_size
        if letterbox := self.letterbox_size:
            short_side, long_side = letterbox if size[0] <= size[1] else letterbox[::-1]
        return _C.compute_resized_size(
            size, math.ceil(short_side * scale), math.ceil(long_side * scale), self.size_multiple
        )

    def has_mosaics(self, epoch: int) -> bool:
        """Return False in the last quarter of the epochs, so training ends on realistic images."""
        return "mosaic" in self.augment and epoch < max(self.epochs * 3 // 4, 1)

    def compute_lr(self, epoch: int, step: int, steps_per_epoch: int) -> float:
        """Return the scheduled learning rate. `epoch` and `step` count from 0."""
        total, done = self.epochs * steps_per_epoch, epoch * steps_per_epoch + step  # in steps
        warm_up_steps = min(500, math.ceil(total / 20)) if self.warm_up is None else self.warm_up
        decay = {
            "cosine": (1 + math.cos(math.pi * done / total)) / 2,
            "step": 0.1 ** ((done >= total * 8 / 12) + (done >= total * 11 / 12)),
            "constant": 1.0,
        }
        return self.lr * min(1, (done + 1) / max(warm_up_steps, 1)) * decay[self.schedule]
