from typing import Any, Self

import torch

from nopad import _C
from nopad._batches.ragged import SegmentedBatch


class BoxBatch(SegmentedBatch):
    """The (x1, y1, x2, y2) boxes of N images: `values` [K, 4] and N + 1 `offsets`.

    Boxes are float32 or float64. Other dtypes are converted to float32.
    """

    _native = _C.BoxBatchMethods

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert `values` as `Tensor.to` does, but never to a dtype narrower than float32."""
        requested = self.values[:0].to(*args, **kwargs)
        if requested.dtype in (torch.float32, torch.float64):
            return super().to(*args, **kwargs)
        return super().to(requested.device, torch.float32)
