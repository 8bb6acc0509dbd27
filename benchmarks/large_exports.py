"""The models that runtimes.py times, each as a nopad model file and as an ONNX export."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nopad
from transformer_detectors import get_random_model_builders, load_detr
from workload import (
    MOBILENET,
    REFERENCE_BATCH,
    RESNET,
    make_images,
    make_uint8_images,
    resize_like_rcnn,
    write_onnx,
    write_weights,
)


@dataclass(frozen=True)
class Export:
    """The inputs and the output decoder of an exported model."""

    images: list[Tensor]
    onnx_inputs: list[Any]  # `images`, preprocessed for the ONNX model
    get_scores: Callable[[Any], Tensor]  # maps the ONNX outputs for one image to its scores


def _export_rcnn(name: str, directory: Path) -> Export:
    write_weights(directory, name)
    write_onnx(directory)
    images = make_images(REFERENCE_BATCH)
    onnx_inputs = [resize_like_rcnn(image).numpy() for image in images]
    return Export(images, onnx_inputs, lambda outputs: torch.tensor(outputs[2]))


class _LogitsAndBoxes(torch.nn.Module):
    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        self.hf_model = hf_model

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.hf_model(pixel_values=pixels)
        return outputs.logits, outputs.pred_boxes


def _export_transformer(build_model: Callable[[], tuple[Any, Any]], directory: Path) -> Export:
    hf_model, processor = build_model()
    model = nopad.from_transformers(hf_model, processor)
    model.score_threshold = 0
    nopad.save(model, directory / "model.safetensors")
    images = make_uint8_images(REFERENCE_BATCH)
    onnx_inputs = [processor([image], return_tensors="pt")["pixel_values"] for image in images]
    is_static = len({pixels.shape for pixels in onnx_inputs}) == 1
    torch.onnx.export(
        _LogitsAndBoxes(hf_model).eval(),
        (onnx_inputs[0],),
        directory / "model.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        dynamic_axes=None if is_static else {"image": [2, 3]},
    )

    def get_scores(outputs: Any) -> Tensor:
        logits = torch.tensor(outputs[0][0])
        if hf_model.config.model_type == "detr":
            return logits.softmax(1)[:, :-1].amax(1)
        return logits.sigmoid().flatten()

    return Export(images, [pixels.numpy() for pixels in onnx_inputs], get_scores)


EXPORTERS: dict[str, Callable[[Path], Export]] = {
    "Faster R-CNN ResNet-50": partial(_export_rcnn, RESNET),
    "Faster R-CNN MobileNetV3": partial(_export_rcnn, MOBILENET),
    "RT-DETRv2 ResNet-18": partial(
        _export_transformer, get_random_model_builders()["RT-DETRv2 ResNet-18"]
    ),
    "DETR ResNet-50": partial(_export_transformer, load_detr),
}


def export_model(name: str, directory: Path) -> Export:
    """Write model.safetensors and model.onnx to `directory`."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return EXPORTERS[name](directory)
