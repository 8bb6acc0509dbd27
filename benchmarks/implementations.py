"""The implementations of a torchvision detector that models.py and releases.py time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import FrozenBatchNorm2d

import nopad
from harness import Run, make_onnx_session
from workload import Sizes, group_images, load_model, make_images, make_targets, resize_like_rcnn

Detections = dict[str, Tensor]
RESULT_KEYS = ("boxes", "labels", "scores")


@dataclass(frozen=True)
class Implementation:
    engine: str  # nopad, torchvision or ONNX Runtime
    batching: str = ""  # for torchvision: padded, grouped or loop
    is_tuned: bool = False  # channels last, and huge pages
    is_compiled: bool = False  # folded norms, and torch.compile on the backbone

    def __str__(self) -> str:
        if self.engine != "torchvision":
            return self.engine
        if self.is_compiled:
            return f"torchvision, compiled, {self.batching}"
        return f"torchvision, {'tuned' if self.is_tuned else 'default'}, {self.batching}"


@dataclass(frozen=True)
class BenchmarkCase:
    implementation: Implementation
    sizes: Sizes
    is_training: bool
    thread_count: int


@torch.no_grad()
def _fold_norms(parent: torch.nn.Module) -> None:
    """Fold each FrozenBatchNorm2d into the convolution that precedes it in the same module."""
    previous: Any = None
    for name, child in list(parent.named_children()):
        if isinstance(child, FrozenBatchNorm2d):
            statistics = (child.running_mean, child.running_var, child.eps)
            previous.weight, previous.bias = torch.nn.utils.fuse_conv_bn_weights(
                previous.weight, previous.bias, *statistics, child.weight, child.bias
            )
            setattr(parent, name, torch.nn.Identity())
        _fold_norms(child)
        previous = child


def _load_torch_model(implementation: Implementation, directory: Path) -> Any:
    model = load_model(directory)
    if implementation.engine == "nopad":
        return nopad.from_torchvision(model)
    if implementation.is_compiled:
        _fold_norms(model.backbone)
        model.backbone.compile(dynamic=False, options={"freezing": True})
    return model.to(memory_format=torch.channels_last) if implementation.is_tuned else model


def _make_training_step(case: BenchmarkCase, directory: Path) -> Run:
    images, targets = make_images(case.sizes), make_targets(case.sizes)
    model = _load_torch_model(case.implementation, directory).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # With a learning rate of zero, every step does the same work.
    optimizer = torch.optim.SGD(parameters, lr=0, momentum=0.9)

    def run_step() -> float:
        optimizer.zero_grad()
        total_loss = 0.0
        for group in group_images(images, case.implementation.batching):
            losses = model([images[i] for i in group], [targets[i] for i in group])
            loss = torch.stack(list(losses.values())).sum() * len(group) / len(images)
            loss.backward()
            total_loss += loss.item()
        optimizer.step()
        return total_loss

    return run_step


def _detect_with_onnx(session: Any, image: Tensor) -> Detections:
    resized = resize_like_rcnn(image)
    boxes, labels, scores = map(torch.tensor, session.run(None, {"image": resized.numpy()}))
    boxes = resize_boxes(boxes, resized.shape[1:], image.shape[1:])
    return {"boxes": boxes, "labels": labels, "scores": scores}


def _make_detector(
    case: BenchmarkCase, directory: Path
) -> Callable[[list[Tensor]], list[Detections]]:
    if case.implementation.engine == "nopad":
        return nopad.Detector(directory / "model.safetensors")
    if case.implementation.engine == "ONNX Runtime":
        session = make_onnx_session(directory / "model.onnx", case.thread_count)
        return lambda images: [_detect_with_onnx(session, image) for image in images]
    model = _load_torch_model(case.implementation, directory)

    @torch.inference_mode()
    def detect_in_groups(images: list[Tensor]) -> list[Detections]:
        results: dict[int, Detections] = {}
        for group in group_images(images, case.implementation.batching):
            results.update(zip(group, model([images[i] for i in group]), strict=True))
        return [results[index] for index in range(len(images))]

    return detect_in_groups


def make_run(case: BenchmarkCase, directory: Path) -> Run:
    """Return a function that runs `case` once, and returns its loss or its detections."""
    torch.set_num_threads(case.thread_count)
    if case.is_training:
        return _make_training_step(case, directory)
    detector, images = _make_detector(case, directory), make_images(case.sizes)
    return lambda: [{key: result[key] for key in RESULT_KEYS} for result in detector(images)]
