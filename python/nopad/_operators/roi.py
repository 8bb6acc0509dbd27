"""The ROI operators, with torchvision's signatures. docs/operators.md has the exact rules.

`input` is a ragged `ImageBatch` or an [N, C, H, W] tensor. `boxes` is a `BoxBatch`, a list with a
[boxes, 4] tensor for each image, or one [K, 5] tensor whose first column is the image index.
The result is [K, C, h, w]: channels-last for ragged or channels-last input, otherwise contiguous.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nopad._batches.box_batch import BoxBatch
from nopad._batches.functions import IntOrPair, to_pair
from nopad._batches.image_batch import ImageBatch

Features = ImageBatch | Tensor
Boxes = BoxBatch | Tensor | Sequence[Tensor]


def _pack_boxes(boxes: Boxes, device: torch.device) -> tuple[Tensor, list[int]]:
    """Return all boxes as one tensor, and their per-image offsets ([] for a [K, 5] tensor)."""
    if isinstance(boxes, Tensor):
        return boxes, []
    if len(boxes) == 0:
        return torch.empty(0, 4, device=device), [0]
    if not isinstance(boxes, BoxBatch) and not torch.compiler.is_compiling():
        boxes = BoxBatch.from_list(boxes)
    if isinstance(boxes, BoxBatch):
        return boxes.values, list(boxes.offsets)
    # torch.compile cannot trace into the C++ BoxBatch.from_list.
    offsets = [0]
    for image_boxes in boxes:
        offsets.append(offsets[-1] + image_boxes.shape[0])
    return torch.cat([tensor.reshape(tensor.shape[0], 4) for tensor in boxes]), offsets


def _call_operator(
    op: str, levels: Sequence[Features], boxes: Boxes, output_size: IntOrPair, *options: object
) -> Tensor:
    if len(levels) == 0:
        raise ValueError(f"{op}: input must have at least one level, got 0")
    is_nchw_tensor = isinstance(levels[0], Tensor)
    tensors: list[Tensor] = []
    sizes: list[int] = []
    for level in levels:
        if isinstance(level, Tensor) and is_nchw_tensor:
            if level.dim() != 4:
                raise ValueError(
                    f"{op}: input must be [images, channels, height, width], got {level.shape}"
                )
            tensors.append(level)
            sizes += [level.shape[0], level.shape[2], level.shape[3]]
        elif isinstance(level, ImageBatch) and not is_nchw_tensor:
            if len(level) != len(levels[0]):  # C++ cannot detect this from the flattened sizes.
                raise ValueError(
                    f"{op}: the levels of input must have equal image counts, "
                    f"got {len(levels[0])} and {len(level)}"
                )
            tensors.append(level.values)
            sizes += [length for size in level.sizes for length in size]
        else:
            type_name = type(level).__name__
            raise TypeError(f"{op}: input must be all tensors or all ImageBatches, got {type_name}")
    box_values, offsets = _pack_boxes(boxes, tensors[0].device)
    input = tensors if op == "roi_align" else tensors[0]
    output: Tensor = getattr(torch.ops.nopad, op)(
        input, sizes, is_nchw_tensor, box_values, offsets, to_pair(output_size), *options
    )
    if not is_nchw_tensor or (
        tensors[0].is_contiguous(memory_format=torch.channels_last)
        and not tensors[0].is_contiguous()
    ):
        return output
    nchw: Tensor = torch.ops.nopad.transpose_matrices(output.permute(0, 2, 3, 1).flatten(1, 2))
    return nchw.view(output.shape)


def roi_align(
    input: Features,
    boxes: Boxes,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Average bilinear samples in each bin of each box."""
    options = (sampling_ratio, aligned)
    if not (isinstance(input, Tensor) and input.is_quantized):
        return _call_operator("roi_align", [input], boxes, output_size, [spatial_scale], *options)
    # torch's quantized dtypes are deprecated, so the kernel takes their integer representation.
    scale, zero_point = input.q_scale(), input.q_zero_point()
    if isinstance(boxes, Tensor) and boxes.is_quantized:
        boxes = boxes.dequantize()
    values = input.int_repr()
    output = quantized_roi_align(
        values, boxes, output_size, spatial_scale, *options, scale=scale, zero_point=zero_point
    )
    # torch has no public function that wraps integers in a quantized tensor.
    return torch._make_per_tensor_quantized_tensor(output, scale, zero_point)


def multi_scale_roi_align(
    input: Sequence[Features],
    boxes: Boxes,
    output_size: IntOrPair,
    scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> Tensor:
    """Apply `roi_align` to a pyramid, finest level first. A box's area selects its level."""
    options = (scales, sampling_ratio, aligned, canonical_scale, canonical_level)
    return _call_operator("roi_align", input, boxes, output_size, *options)


def quantized_roi_align(
    input: Features,
    boxes: Boxes,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    scale: float,
    zero_point: int,
    output_scale: float | None = None,
    output_zero_point: int | None = None,
) -> Tensor:
    """Apply `roi_align` to int8 or uint8 values q that represent (q - zero_point) * scale."""
    quantization = (scale, zero_point, output_scale, output_zero_point)
    options = (spatial_scale, sampling_ratio, aligned, *quantization)
    return _call_operator("quantized_roi_align", [input], boxes, output_size, *options)


def roi_pool(
    input: Features, boxes: Boxes, output_size: IntOrPair, spatial_scale: float = 1.0
) -> Tensor:
    """Take the maximum in each bin of each box, with bin edges rounded to integer pixels."""
    return _call_operator("roi_pool", [input], boxes, output_size, spatial_scale)


def ps_roi_align(
    input: Features,
    boxes: Boxes,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    """Apply position-sensitive ROI align: bin (i, j) of channel c reads input channel
    (c * h + i) * w + j."""
    options = (spatial_scale, sampling_ratio)
    return _call_operator("ps_roi_align", [input], boxes, output_size, *options)


def ps_roi_pool(
    input: Features, boxes: Boxes, output_size: IntOrPair, spatial_scale: float = 1.0
) -> Tensor:
    """Apply position-sensitive average pooling, with bin edges rounded to integer pixels."""
    return _call_operator("ps_roi_pool", [input], boxes, output_size, spatial_scale)
