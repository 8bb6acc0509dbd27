"""A single-level YOLO whose first layer is a convolution, and a reference decoder in torch."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import batched_nms, box_convert

from tiny_yolo import export_onnx

IMAGE_SIZE, STRIDE = 64, 8


class SingleLevelYolo(nn.Module):
    """`preprocess` runs before the stem, `block` after the stem, and `edit` on the scores."""

    def __init__(
        self,
        class_count=2,
        channel_count=3,
        *,
        preprocess=None,
        block=None,
        edit=None,
        distance=1.5,
    ):
        super().__init__()
        torch.manual_seed(0)
        self.preprocess, self.block, self.edit = (
            step or nn.Identity() for step in (preprocess, block, edit)
        )
        self.stem = nn.Conv2d(channel_count, 16, STRIDE, STRIDE)
        self.distances, self.classes = nn.Conv2d(16, 4, 1), nn.Conv2d(16, class_count, 1)
        nn.init.normal_(self.stem.weight, std=0.6 / channel_count)
        nn.init.normal_(self.classes.weight, std=0.3)
        nn.init.constant_(self.distances.bias, distance)
        self.distances.weight.data *= distance / 8
        self.requires_grad_(False)

    def forward(self, images):
        features = self.block(F.silu(self.stem(self.preprocess(images))))
        height, width = map(int, features.shape[2:])
        centers = torch.tensor([[x + 0.5, y + 0.5] for y in range(height) for x in range(width)]).T
        top_left, bottom_right = self.distances(features).flatten(2).chunk(2, 1)
        boxes = STRIDE * torch.cat(
            [centers + (bottom_right - top_left) / 2, top_left + bottom_right], 1
        )
        return torch.cat([boxes, self.edit(self.classes(features).flatten(2).sigmoid())], 1)


def export_yolo(path, module, size=IMAGE_SIZE, **metadata):
    example = torch.rand(1, module.stem.in_channels, size, size)
    return export_onnx(
        module, path, example, metadata={key: str(value) for key, value in metadata.items()}
    )


def make_image(channel_count=3, size=(IMAGE_SIZE, IMAGE_SIZE)):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, (channel_count, *size), dtype=torch.uint8, generator=generator)


def decode_output(output, nms_threshold=0.7, limit=300, score_threshold=0.25, *, multi_label=False):
    """Return the detections in `output` [4 + classes, cells], without clipping the boxes."""
    boxes, scores = box_convert(output[:4].T, "cxcywh", "xyxy"), output[4:].T
    is_candidate = scores > score_threshold
    if not multi_label:
        is_candidate &= F.one_hot(scores.argmax(1), scores.shape[1]).bool()
    cells, labels = is_candidate.nonzero().T
    boxes, scores = boxes[cells], scores[cells, labels]
    keep = batched_nms(boxes, scores, labels, nms_threshold)[:limit]
    assert len(keep) >= 3
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def assert_same_scores(actual, expected):
    assert len(actual["scores"]) == len(expected["scores"])
    torch.testing.assert_close(actual["scores"], expected["scores"], rtol=0, atol=1e-4)
    assert actual["labels"].bincount().equal(expected["labels"].bincount())
