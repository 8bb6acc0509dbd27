"""Applies the `transform` of `nopad.train`, with the tv_tensors of torchvision's v2 API."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as transforms

from nopad._models.targets import MASK_WINDOWS
from nopad._training.augmentation import AugmentParams
from nopad._training.config import TrainConfig
from nopad._training.loader import Target
from nopad._training.masks import expand_masks, to_mask_windows

Transform = Callable[[tv_tensors.Image, dict[str, Tensor]], tuple[Tensor, Mapping[str, Tensor]]]


@dataclass(frozen=True)
class CustomTransform:
    transform: Transform
    config: TrainConfig

    def __call__(
        self, image: Tensor, target: Target, sample: AugmentParams
    ) -> tuple[Tensor, Target]:
        inputs = _wrap_target(target, sample.size)
        keys = list(inputs)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(sample.seed)
            image, result = _check_result(self.transform(tv_tensors.Image(image), inputs), keys)
        config = self.config
        if config.fixed_size or config.has_static_shape or config.size_multiple > 1:
            # The model accepts only certain sizes, so the planned size is restored.
            image = transforms.resize(image, sample.size)
            for key in result.keys() - {"labels", "visibility"}:
                result[key] = transforms.resize(result[key], sample.size)
        return image.as_subclass(Tensor), _unwrap_target(result)


def _to_tv_tensors(target: Mapping[str, Tensor], size: tuple[int, ...]) -> dict[str, Tensor]:
    fields = dict(target)
    boxes = fields["boxes"].reshape(-1, 4).float()
    fields["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
    if "masks" in fields:
        fields["masks"] = tv_tensors.Mask(fields["masks"])
    if "keypoints" in fields:
        fields["keypoints"] = tv_tensors.KeyPoints(fields["keypoints"], canvas_size=size)
    return fields


def _wrap_target(target: Target, size: tuple[int, int]) -> dict[str, Tensor]:
    fields = {key: target[key] for key in ("boxes", "labels")}
    if "masks" in target:
        fields["masks"] = expand_masks(target["masks"], target[MASK_WINDOWS], size)
    if "keypoints" in target:
        fields["keypoints"] = target["keypoints"][..., :2]
        fields["visibility"] = target["keypoints"][..., 2]
    return _to_tv_tensors(fields, size)


def _check_result(result: object, keys: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
    image = target = None
    if isinstance(result, tuple | list) and len(result) == 2:
        image, target = result
    if not isinstance(image, Tensor) or image.dim() != 3 or not isinstance(target, Mapping):
        raise TypeError("transform must return an image as a [C, H, W] tensor, and its target")
    for key in keys:
        if not isinstance(target.get(key), Tensor) or len(target[key]) != len(target["boxes"]):
            raise ValueError(f"transform must return {key}, as a tensor with an entry for each box")
    fields = {key: target[key] for key in keys}
    if isinstance(fields["boxes"], tv_tensors.BoundingBoxes):
        fields["boxes"] = transforms.convert_bounding_box_format(fields["boxes"], new_format="XYXY")
    if "masks" in fields and fields["masks"].shape[1:] != image.shape[1:]:
        raise ValueError("transform must return masks of the image's size")
    return image, _to_tv_tensors(fields, image.shape[1:])


def _unwrap_target(target: dict[str, Tensor]) -> Target:
    """Convert tv_tensors to plain tensors, and drop the objects whose clipped boxes are empty."""
    boxes = target["boxes"] = transforms.clamp_bounding_boxes(target["boxes"])
    keep = (boxes[:, 2:] > boxes[:, :2]).all(1)
    fields = {key: value.as_subclass(Tensor)[keep] for key, value in target.items()}
    if "masks" in fields:
        fields["masks"], fields[MASK_WINDOWS] = to_mask_windows(fields["masks"])
    if "keypoints" in fields:
        visibility = fields.pop("visibility")[..., None]
        fields["keypoints"] = torch.cat([fields["keypoints"], visibility], 2)
    return fields
