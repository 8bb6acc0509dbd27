from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nopad._operators.masks import paste_masks

if TYPE_CHECKING:
    import supervision


def to_supervision(
    result: Mapping[str, Tensor],
    class_names: Sequence[str] = (),
    size: tuple[int, int] | None = None,
) -> "supervision.Detections":
    """Convert one image's boxes, masks and oriented boxes for supervision's annotators.

    A `result` with `box_masks` (see `compact_masks`) needs the image's (height, width) as `size`.
    """
    if find_spec("supervision") is None:
        raise ImportError("to_supervision needs supervision: pip install supervision")
    import supervision

    if not isinstance(result, Mapping):
        raise TypeError("result must be the dict for one image, such as detector(images)[0]")
    result = {key: value.detach().cpu() for key, value in result.items()}
    labels, data = result["labels"].numpy().copy(), {}
    if len(class_names):
        if (label := labels.max(initial=0)) >= len(class_names):
            raise ValueError(f"class_names has {len(class_names)} names, but got label {label}")
        data["class_name"] = np.array(class_names)[labels]
    if "rotated_boxes" in result:
        data["xyxyxyxy"] = _compute_corners(result["rotated_boxes"]).numpy()
    masks = _binarize_masks(result, size)
    return supervision.Detections(
        xyxy=result["boxes"].float().numpy().copy(),
        mask=None if masks is None else masks.numpy(),
        confidence=result["scores"].float().numpy().copy(),
        class_id=labels,
        data=data,
    )


def _binarize_masks(result: Mapping[str, Tensor], size: tuple[int, int] | None) -> Tensor | None:
    if "box_masks" not in result:
        return result["masks"][:, 0] > 0.5 if "masks" in result else None
    if size is None:
        raise ValueError("result has compact masks, so size must be the image's (height, width)")
    masks = torch.empty(len(result["boxes"]), *size, dtype=torch.bool)
    # Masks are pasted one at a time, because float masks need four times the memory.
    for mask, box_mask, box in zip(masks, result["box_masks"], result["boxes"], strict=True):
        mask[:] = paste_masks(box_mask[None], box[None], size)[0, 0] > 0.5
    return masks


def _compute_corners(rotated_boxes: Tensor) -> Tensor:
    """Return [boxes, 4, 2] corner coordinates, in order around each box."""
    x, y, width, height, angle = rotated_boxes[:, None].float().unbind(2)
    dx = width * torch.tensor([-0.5, 0.5, 0.5, -0.5])
    dy = height * torch.tensor([-0.5, -0.5, 0.5, 0.5])
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([x + dx * cos - dy * sin, y + dx * sin + dy * cos], 2)
