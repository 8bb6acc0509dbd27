"""The importer accepts a YOLOX head with raw or with decoded boxes, and rejects any other."""

import pytest
import torch
from torch import nn

import nopad
from tiny_yolo import export_onnx

pytestmark = pytest.mark.cpu_only

STRIDE, HEIGHT, WIDTH = 32, 3, 4


class Yolox(nn.Module):
    def __init__(self, transform_boxes):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(3, channel_count, STRIDE, STRIDE) for channel_count in (4, 1, 3)
        )
        self.transform_boxes = transform_boxes

    def forward(self, images):
        boxes, objectness, class_logits = (conv(images).flatten(2) for conv in self.convs)
        outputs = [self.transform_boxes(boxes), objectness.sigmoid(), class_logits.sigmoid()]
        return torch.cat(outputs, 1).transpose(1, 2)


def decode_boxes(boxes):
    grid = torch.tensor([[x, y] for y in range(HEIGHT) for x in range(WIDTH)]).T.float()
    return torch.cat([boxes[:, :2] + grid, boxes[:, 2:].exp()], 1) * STRIDE


def export_yolox(directory, transform_boxes):
    path, example_input = (
        directory / "yolox.onnx",
        torch.zeros(1, 3, HEIGHT * STRIDE, WIDTH * STRIDE),
    )
    export_onnx(Yolox(transform_boxes).eval(), path, example_input)
    return path


@pytest.mark.parametrize("transform_boxes", [nn.Identity(), decode_boxes], ids=["raw", "decoded"])
def test_detector_accepts_yolox_head(tmp_path, transform_boxes):
    assert len(nopad.Detector(export_yolox(tmp_path, transform_boxes)).class_names) == 3


@pytest.mark.parametrize(
    "transform_boxes", [lambda x: 1.1 * x, lambda x: decode_boxes(x) + 4], ids=["raw", "decoded"]
)
def test_detector_rejects_yolox_head_with_modified_boxes(tmp_path, transform_boxes):
    with pytest.raises(ValueError, match="box decoding matches no known head"):
        nopad.Detector(export_yolox(tmp_path, transform_boxes))
