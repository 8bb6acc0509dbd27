from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, overload

import torch
from torch import Tensor

from nopad import _C
from nopad._batches.dispatch import dispatch
from nopad._batches.ragged import RaggedBatch
from nopad._batches.tensor_like import FeatureBatch, ImageSizes


@dataclass(eq=False, repr=False)
class ImageBatch(FeatureBatch, RaggedBatch):
    """Images of different sizes in one tensor, on which convolutional networks run unchanged.

    `values` is [pixels, channels]: the images in order, each in row-major order. `sizes` contains
    each image's height and width. This class is not a `Tensor`, so unsupported functions raise.
    """

    channel_axis = 1
    _native = _C.ImageBatchMethods

    def __post_init__(self) -> None:
        self.sizes = tuple((height, width) for height, width in self.sizes)
        self._validate_values()

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | Sequence[object]) -> Self: ...
    def __getitem__(self, index: object) -> object:
        """Select images by an int, a slice or a list, or select channels with `batch[:, a:b]`."""
        if isinstance(index, tuple) and len(index) > 1 and isinstance(index[1], slice):
            is_full_image = all(item is Ellipsis or _is_full_slice(item) for item in index[2:])
            if _is_full_slice(index[0]) and is_full_image:
                return dispatch(Tensor.__getitem__, self, index)
        return self._select_images(index)

    def to(self, *args: object, **kwargs: object) -> Self:
        memory_format = kwargs.pop("memory_format", None)
        batch = super().to(*args, **kwargs)
        return batch if memory_format is None else batch.contiguous(memory_format=memory_format)

    def clone(self, *, memory_format: torch.memory_format = torch.preserve_format) -> Self:
        copy: Self = dispatch(Tensor.clone, self, memory_format=memory_format)
        return copy

    @classmethod
    def from_padded(cls, padded: Tensor, sizes: ImageSizes) -> "ImageBatch":
        """Copy the top left `sizes[i]` pixels of each image in `padded` [N, C, H, W]."""
        return cls._native.from_padded(padded, list(sizes))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function of [1, C, H, W] tensors to each image separately."""
        if not self.sizes:
            return self
        results = [function(image) for image in get_nchw_views(self)]
        for result in results:
            if result.dim() != 4 or len(result) != 1:
                shape = list(result.shape)
                raise ValueError(f"ImageBatch.map: expected [1, C, H, W] results, got {shape}")
        return self.from_list(result.squeeze(0) for result in results)


def to_image_batch(images: ImageBatch | Iterable[Tensor]) -> ImageBatch:
    if isinstance(images, Tensor) and images.dim() != 4:
        shape = list(images.shape)
        raise ValueError(f"images must be a list of [C, H, W] tensors, got one of shape {shape}")
    return images if isinstance(images, ImageBatch) else ImageBatch.from_list(images)


def get_nchw_views(batch: ImageBatch) -> list[Tensor]:
    """Return a [1, C, H, W] view of each image."""
    # `image[None]` would have strides that torch does not recognize as channels last.
    return [image.permute(1, 2, 0)[None].permute(0, 3, 1, 2) for image in batch.unbind()]


def _is_full_slice(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)
