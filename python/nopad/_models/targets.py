"""Validates and packs the images and targets that callers pass to a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from nopad import _C
from nopad._batches.box_batch import BoxBatch
from nopad._batches.image_batch import ImageBatch

Images = ImageBatch | Iterable[Tensor]
Target = Mapping[str, Any]  # Users may add keys with values of any type.

# nopad's data loader crops each mask, and stores the crop's position under this target key.
MASK_WINDOWS = "_mask_windows"


def collate(samples: Iterable[tuple[Tensor, Target]]) -> tuple[ImageBatch, list[Target]]:
    """Collate (image, target) pairs, so that a `DataLoader`'s workers pack the images."""
    pairs = list(samples)
    return ImageBatch.from_list(image for image, _ in pairs), [target for _, target in pairs]


def pack_targets(
    targets: Sequence[Target], images: _C.PreparedImages, heads: Sequence[str] = ()
) -> _C.Targets:
    """Pack `targets` for the C++ losses. `heads` may contain "mask" and "keypoint"."""

    def gather_tensors(key: str) -> list[Tensor]:
        for index, target in enumerate(targets):
            if not isinstance(target, Mapping) or not isinstance(target.get(key), Tensor):
                raise TypeError(f"targets[{index}] must be a dict with a tensor under {key!r}")
        return [target[key] for target in targets]

    boxes, has_masks, has_keypoints = gather_tensors("boxes"), "mask" in heads, "keypoint" in heads
    for index, tensor in enumerate(boxes):
        if isinstance(tensor, BoundingBoxes) and tensor.format != BoundingBoxFormat.XYXY:
            raise ValueError(f"targets[{index}]: boxes must be XYXY, got {tensor.format.name}")
    masks = gather_tensors("masks") if has_masks else []
    mask_crops = gather_tensors(MASK_WINDOWS) if masks and MASK_WINDOWS in targets[0] else []
    keypoints = gather_tensors("keypoints") if has_keypoints else []
    labels = gather_tensors("labels")
    return _C.Targets(boxes, labels, masks, mask_crops, keypoints, images, has_masks, has_keypoints)


def split_by_image(values: Tensor, boxes: BoxBatch) -> list[Tensor]:
    """Split `values`, which has one row per box of `boxes`, into one tensor per image."""
    return list(values.tensor_split(list(boxes.offsets[1:-1])))


def make_resized_targets(targets: Sequence[Target], gt: _C.Targets) -> list[Target]:
    """Return `targets` with the resized boxes, as torchvision's transform passes them to a loss."""
    labels_by_image = split_by_image(gt.labels, gt.boxes)
    return [
        {**target, "boxes": boxes, "labels": labels}
        for target, boxes, labels in zip(targets, gt.boxes, labels_by_image, strict=True)
    ]


def resize_masks(target: Target, size: tuple[int, int]) -> Tensor:
    if MASK_WINDOWS in target:
        raise ValueError("a replaced mask loss needs full masks, but nopad train loads only crops")
    masks: Tensor = F.interpolate(target["masks"][:, None].float(), size)
    return masks[:, 0].byte()
