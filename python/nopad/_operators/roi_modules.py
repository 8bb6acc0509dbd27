"""The ROI operators as modules, with torchvision's constructors."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from nopad._batches.functions import IntOrPair, to_pair
from nopad._batches.image_batch import ImageBatch
from nopad._batches.tensor_like import ImageSizes
from nopad._operators import roi
from nopad._operators.roi import Boxes, Features


class _RoiModule(nn.Module):
    def __init__(self, output_size: IntOrPair, spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def extra_repr(self) -> str:
        names = [name for name in vars(self) if not name.startswith("_") and name != "training"]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class RoIPool(_RoiModule):
    def forward(self, input: Features, rois: Boxes) -> Tensor:
        return roi.roi_pool(input, rois, self.output_size, self.spatial_scale)


class PSRoIPool(_RoiModule):
    def forward(self, input: Features, rois: Boxes) -> Tensor:
        return roi.ps_roi_pool(input, rois, self.output_size, self.spatial_scale)


class RoIAlign(_RoiModule):
    def __init__(
        self,
        output_size: IntOrPair,
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Features, rois: Boxes) -> Tensor:
        return roi.roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )


class PSRoIAlign(_RoiModule):
    def __init__(self, output_size: IntOrPair, spatial_scale: float, sampling_ratio: int) -> None:
        super().__init__(output_size, spatial_scale)
        self.sampling_ratio = sampling_ratio

    def forward(self, input: Features, rois: Boxes) -> Tensor:
        return roi.ps_roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio
        )


class MultiScaleRoIAlign(nn.Module):
    """Pool each box from the feature map that the FPN heuristic selects for its area.

    `strides` declares each feature map's stride. By default, every call infers the strides from the
    sizes of the images and the feature maps.
    """

    def __init__(
        self,
        featmap_names: Sequence[str],
        output_size: IntOrPair,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.featmap_names = featmap_names
        self.output_size = to_pair(output_size)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.strides = strides

    def forward(self, x: Mapping[str, Features], boxes: Boxes, image_shapes: ImageSizes) -> Tensor:
        for name in self.featmap_names:
            if name not in x:
                raise ValueError(f"MultiScaleRoIAlign: x has no key {name!r}, only {list(x)}")
        features = [level for name, level in x.items() if name in self.featmap_names]
        strides = self.strides or _infer_strides(features, image_shapes)
        return roi.multi_scale_roi_align(
            features,
            boxes,
            self.output_size,
            [1 / stride for stride in strides],
            self.sampling_ratio,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
        )


def _get_longest_side(sizes: Sequence[Sequence[int]]) -> int:
    return max([1, *(max(size) for size in sizes)])


def _infer_strides(features: Sequence[Features], image_shapes: ImageSizes) -> list[float]:
    """Estimate each level's stride as a power of two.

    Padding and rounding distort a size ratio most on a coarse level or a short side. So this uses
    long sides only: the ratio of the images to level 0, then that of each level to the next.
    """
    strides: list[float] = []
    stride, previous_length = 1.0, _get_longest_side(image_shapes)
    for level in features:
        sizes = level.sizes if isinstance(level, ImageBatch) else [level.shape[-2:]]
        length = _get_longest_side(sizes)
        if strides and previous_length // 2 <= length <= previous_length // 2 + 1:
            stride *= 2
        else:
            stride *= 2.0 ** round(math.log2(previous_length / length))
        strides.append(stride)
        previous_length = length
    return strides
