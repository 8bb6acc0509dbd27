"""Counts the kernel launches and host synchronizations of a pass. The mock GPU is enough:

    build/on-mock-gpu benchmarks/launches.py

`make gpu-check` runs it on a real GPU.
"""

import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import torch
import torchvision

import mock_gpu
import nopad
from families import FAMILIES, make_ragged_batch, make_wrapped_model
from gpu_costs import GpuCosts
from harness import (
    print_header,
    print_row,
)

BATCH_SIZES = (2, 16)


def format_costs(run: Callable[..., object], *batch_sizes: int) -> list[str]:
    run(*make_ragged_batch(2, "cuda"))  # warm-up, which traces the model
    cells = []
    for batch_size in batch_sizes:
        batch = make_ragged_batch(batch_size, "cuda")
        with GpuCosts() as costs:
            run(*batch)
        cells.append(f"{costs.launches.total()}, {costs.syncs.total()}")
    return cells


def run_training_step(model: Any, images: list[torch.Tensor], targets: list[Any]) -> None:
    model.zero_grad()
    torch.stack(list(model(images, targets).values())).sum().backward()


def run_inference(model: Any, images: list[torch.Tensor], _: object) -> None:
    with torch.no_grad():
        model(images)


def run_layers_backward(model: Any, images: list[torch.Tensor], _: object) -> None:
    """Run the forward and backward passes of only the backbone and the RPN head."""
    model.zero_grad()
    if isinstance(model, nopad.RCNN):
        batch = nopad.ImageBatch.from_list(images).to(torch.float32)
        features = list(model.graph_runner("backbone", model.backbone, batch).values())
        head_outputs = model.graph_runner("rpn.head", model.rpn.head, features)
        outputs = [level.values for level in chain(*head_outputs)]
    else:
        features = list(model.backbone(model.transform.batch_images(images).float()).values())
        outputs = list(chain(*model.rpn.head(features)))
    torch.stack([output.sum() for output in outputs]).sum().backward()


def with_float_images(run: Callable[..., object]) -> Callable[..., object]:
    return lambda images, targets: run(torch._foreach_div(images, 255), targets)


def build_faster_rcnn() -> Any:
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    # Small images and few boxes keep the host runner fast, and do not change the counts.
    options = {"min_size": 40, "max_size": 80, "box_batch_size_per_image": 8}
    return detection.FasterRCNN(backbone, 4, rpn_post_nms_top_n_test=8, **options)


def main() -> None:
    if not torch.cuda.is_available():
        mock_gpu.install_mock_gpu()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "transformers scrambles")
    print(f"{torch.cuda.get_device_name()}, float32, torch {torch.__version__}")
    print("Each cell has the number of launches, then of host synchronizations.")
    columns = [
        f"{mode}, {size} images" for mode in ("Inference", "Training") for size in BATCH_SIZES
    ]
    print_header("Faster R-CNN ResNet-50 FPN", *columns, "Layers in training, 16 images")
    torchvision_model = build_faster_rcnn()
    wrapped = nopad.from_torchvision(deepcopy(torchvision_model))
    detector = nopad.Detector(wrapped, device="cuda")
    for name, model, engine in (
        ("nopad", wrapped.cuda(), detector),
        ("torchvision, padded", torchvision_model.cuda(), torchvision_model),
    ):
        model.eval()
        cells = format_costs(with_float_images(partial(run_inference, engine)), *BATCH_SIZES)
        cells += format_costs(
            with_float_images(partial(run_training_step, model.train())), *BATCH_SIZES
        )
        print_row(name, *cells, *format_costs(partial(run_layers_backward, model), 16))
    print_header("The tests' small models", *columns)
    for family in FAMILIES:
        model = make_wrapped_model(family)
        cells = format_costs(
            partial(run_inference, nopad.Detector(model, device="cuda")), *BATCH_SIZES
        )
        print_row(
            family,
            *cells,
            *format_costs(partial(run_training_step, model.cuda().train()), *BATCH_SIZES),
        )


if __name__ == "__main__":
    main()
