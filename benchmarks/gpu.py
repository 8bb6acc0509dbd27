"""End-to-end models on a GPU, compared with torchvision and transformers. It downloads nothing.

Weights are random, with score thresholds at 0 so that every image gets its full 100 detections.
torch's TF32 switches are at their defaults. nopad runs with each of its convolution paths.
"""

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any
from unittest import mock

import torch
import torchvision
from torch import Tensor

import nopad
from harness import (
    benchmark_interleaved,
    make_parser,
    print_timings,
    set_up_benchmark,
)
from workload import group_images, to_transformers_labels

SIZES = [
    (480, 640),
    (640, 427),
    (427, 640),
    (375, 500),
    (640, 480),
    (333, 500),
    (612, 612),
    (360, 640),
]
BATCHING_MODES = ("padded", "grouped", "loop")
# Only `Detector` has kernels of its own. In training, the default is "halo_tiles".
CONV_ENVIRONMENTS = {
    "default": {},
    "halo_tiles": {"NOPAD_GPU_CONV": "halo_tiles"},
    "images": {"NOPAD_GPU_CONV": "images"},
}

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]


def make_batch(count: int, device: torch.device) -> Batch:
    """Return random images with seven objects each, which is COCO's average."""
    images, targets = [], []
    for height, width in SIZES[:count]:
        corners, box_sizes = torch.rand(2, 7, 2) * torch.tensor([width, height]) / 2
        boxes = torch.cat([corners, corners + box_sizes * 0.9 + 8], 1)
        masks = torch.zeros(7, height, width, dtype=torch.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist(), strict=True):
            mask[y1:y2, x1:x2] = 1
        target = {"boxes": boxes, "labels": torch.randint(1, 80, (7,)), "masks": masks}
        images.append(torch.rand(3, height, width, device=device))
        targets.append({key: value.to(device) for key, value in target.items()})
    return images, targets


def split_batch(batch: Batch, batching: str) -> list[Batch]:
    images, targets = batch
    return [
        ([images[i] for i in group], [targets[i] for i in group])
        for group in group_images(images, batching)
    ]


class MaskRcnn:
    name, library = "Mask R-CNN ResNet-50 FPN", "torchvision"

    def __init__(self) -> None:
        detection = torchvision.models.detection
        backbone = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnet50", weights=None
        )
        for name, buffer in backbone.named_buffers():
            if name.endswith("bn3.weight"):  # keeps the activations of random blocks bounded
                buffer.fill_(0.1)
        self.model = detection.MaskRCNN(backbone, 91, box_score_thresh=0.0)

    def wrap_model(self) -> Any:
        return nopad.from_torchvision(deepcopy(self.model))

    def run_baseline(self, model: Any, images: list[Tensor], targets: Any) -> Any:
        return model(images, targets) if model.training else model(images)


class Detr:
    name, library = "DETR ResNet-50", "transformers"

    def __init__(self) -> None:
        import transformers as hf

        config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_indices=[4]), num_labels=91)
        self.model = hf.DetrForObjectDetection(config)
        self.processor = hf.DetrImageProcessor(do_rescale=False)

    def wrap_model(self) -> Any:
        return nopad.from_transformers(deepcopy(self.model), self.processor)

    def run_baseline(self, model: Any, images: list[Tensor], targets: Any) -> Any:
        inputs = self.processor(images, return_tensors="pt", device=images[0].device)
        sizes = [image.shape[1:] for image in images]
        if not model.training:
            return self.processor.post_process_object_detection(model(**inputs), 0, sizes)
        labels = to_transformers_labels(targets, sizes)
        return {"loss": model(**inputs, labels=labels).loss}


def make_pass(
    model: Any, call: Callable[..., Any], groups: list[Batch], dtype: torch.dtype, training: bool
) -> Callable[[], None]:
    # With a learning rate of zero, every step does the same work.
    optimizer = torch.optim.SGD(model.parameters(), 0, 0.9) if training else None
    device = groups[0][0][0].device.type

    def run_pass() -> None:
        for images, targets in groups:
            with (
                torch.set_grad_enabled(training),
                torch.autocast(device, dtype, dtype != torch.float32),
            ):
                result = call(images, targets)
            if training:
                torch.stack(list(result.values())).sum().backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return run_pass


def make_nopad_pass(
    model: Any, batch: Batch, dtype: torch.dtype, training: bool, environment: dict[str, str]
) -> Callable[[], None]:
    device, set_environment = batch[0][0].device, mock.patch.dict(os.environ, environment)
    if training:
        run = make_pass(model, model.to(device).train(), [batch], dtype, training)
    else:
        with set_environment:
            detector = nopad.Detector(model, device=device, dtype=dtype)
        run = make_pass(None, lambda images, _: detector(images), [batch], dtype, training)

    def run_in_environment() -> None:
        with set_environment:
            run()

    return run_in_environment


def make_implementations(
    workload: Any, batch: Batch, dtype: torch.dtype, training: bool
) -> dict[str, Any]:
    device, model = batch[0][0].device, workload.wrap_model()
    runs: dict[str, Any] = {
        f"nopad, {path}": make_nopad_pass(model, batch, dtype, training, environment)
        for path, environment in CONV_ENVIRONMENTS.items()
        if environment or not training
    }
    memory_formats = {"default": torch.contiguous_format, "channels last": torch.channels_last}
    for format_name, memory_format in memory_formats.items():
        baseline = deepcopy(workload.model).to(device, memory_format=memory_format).train(training)
        for batching in BATCHING_MODES:
            runs[f"{workload.library}, {format_name}, {batching}"] = make_pass(
                baseline,
                partial(workload.run_baseline, baseline),
                split_batch(batch, batching),
                dtype,
                training,
            )
    return runs


def main() -> None:
    parser = make_parser(__doc__, repeat_count=10)
    parser.add_argument(
        "--models", nargs="+", choices=("maskrcnn", "detr"), default=["maskrcnn", "detr"]
    )
    parser.add_argument(
        "--dtypes", nargs="+", choices=("bfloat16", "float32"), default=["bfloat16", "float32"]
    )
    parser.add_argument("--images", type=int, default=len(SIZES))
    args = set_up_benchmark(parser.parse_args())
    batch = make_batch(args.images, args.device)
    for key in args.models:
        workload = MaskRcnn() if key == "maskrcnn" else Detr()
        for name in args.dtypes:
            for mode in ("training step", "inference"):
                runs = make_implementations(
                    workload, batch, getattr(torch, name), mode != "inference"
                )
                timings = benchmark_interleaved(runs, args.rounds)
                print_timings(f"{workload.name}, {name}, {mode}", timings)


if __name__ == "__main__":
    main()
