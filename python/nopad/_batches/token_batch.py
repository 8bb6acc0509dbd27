from nopad import _C
from nopad._batches.ragged import SegmentedBatch


class TokenBatch(SegmentedBatch):
    """The tokens of N images: `values` [T, C, ...] and N + 1 `offsets`."""

    _native = _C.TokenBatchMethods
