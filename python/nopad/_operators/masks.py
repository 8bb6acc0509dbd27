from torch import Tensor

from nopad import _C
from nopad._batches.box_batch import BoxBatch


def paste_masks(box_masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `box_masks` [boxes, 1, M, M] to `boxes`, and return [boxes, 1, height, width]."""
    return _C.paste_masks(box_masks, BoxBatch.from_list([boxes]), [size])[0]
