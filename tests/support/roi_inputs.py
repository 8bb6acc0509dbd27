"""Random feature maps and boxes, and test cases that pair a ROI operator with its reference."""

from dataclasses import dataclass

import torch
import torchvision
from hypothesis import strategies as st

import nopad

ROI_OPERATORS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

image_sizes = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)


def make_random_boxes(count, height, width, *, overhang=0.25, min_size=0.0):
    """Return boxes that extend past each image edge by up to `overhang` times the image size."""
    size = torch.tensor([width, height])
    corners = (torch.rand(count, 2, 2) * (1 + 2 * overhang) - overhang) * size
    return torch.cat([corners.amin(1), corners.amax(1) + min_size], dim=1)


def make_random_batch(sizes, channels, device="cpu", dtype=torch.float32):
    images = [torch.randn(channels, *size, dtype=dtype) for size in sizes]
    return nopad.ImageBatch.from_list(images).to(device)


@dataclass
class RoiCase:
    operator_name: str
    images: list[torch.Tensor]
    boxes: list[torch.Tensor]
    options: dict[str, object]

    def run_nopad(self, images, device):
        batch = nopad.ImageBatch.from_list(images).to(device)
        boxes = [image_boxes.to(device) for image_boxes in self.boxes]
        return getattr(nopad.ops, self.operator_name)(batch, boxes, **self.options)

    def run_torchvision(self, images):
        operator = getattr(torchvision.ops, self.operator_name)
        outputs = [
            operator(image[None], [boxes.to(image.dtype)], **self.options)
            for image, boxes in zip(images, self.boxes, strict=True)
        ]
        return torch.cat(outputs)


@st.composite
def roi_cases(draw, operator_name):
    torch.manual_seed(draw(seeds))
    sizes = draw(image_sizes)
    output_size = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    scale = draw(st.sampled_from([1.0, 0.5, 0.3, 2.0]))
    options = {"output_size": output_size, "spatial_scale": scale}
    if "align" in operator_name:
        options["sampling_ratio"] = draw(st.sampled_from([-1, 0, 1, 2, 5]))
    if operator_name == "roi_align":
        options["aligned"] = draw(st.booleans())
    # These channel counts exercise every vector width and the scalar tail of the kernels.
    channels = draw(st.sampled_from([1, 3, 5, 8, 16, 37, 183]))
    if operator_name.startswith("ps_"):
        channels = min(channels, 9) * output_size[0] * output_size[1]
    images = [torch.randn(channels, *size) for size in sizes]
    box_counts = [draw(st.integers(0, 6)) for _ in sizes]
    boxes = [
        make_random_boxes(count, *size, min_size=0.01) / scale
        for count, size in zip(box_counts, sizes, strict=True)
    ]
    return RoiCase(operator_name, images, boxes, options)
