"""Detection operators for ragged batches. On dense tensors, they replace `torchvision.ops`."""

from typing import Any

from nopad._operators.attention import attention, deformable_attention
from nopad._operators.masks import paste_masks
from nopad._operators.nms import batched_nms, nms, segmented_nms
from nopad._operators.roi import (
    multi_scale_roi_align,
    ps_roi_align,
    ps_roi_pool,
    quantized_roi_align,
    roi_align,
    roi_pool,
)
from nopad._operators.roi_modules import (
    MultiScaleRoIAlign,
    PSRoIAlign,
    PSRoIPool,
    RoIAlign,
    RoIPool,
)

__all__ = [
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "RoIAlign",
    "RoIPool",
    "attention",
    "batched_nms",
    "deformable_attention",
    "multi_scale_roi_align",
    "nms",
    "paste_masks",
    "ps_roi_align",
    "ps_roi_pool",
    "quantized_roi_align",
    "roi_align",
    "roi_pool",
    "segmented_nms",
]


def __getattr__(name: str) -> Any:
    """Forward the remaining names, such as `box_iou`, to `torchvision.ops`."""
    if not name.startswith("_"):  # `from nopad.ops import nms` looks up `__path__`.
        import torchvision  # slow to import, and nopad's own operators do not need it

        if name in torchvision.ops.__all__:
            return getattr(torchvision.ops, name)
    raise AttributeError(f"module 'nopad.ops' has no attribute {name!r}")
