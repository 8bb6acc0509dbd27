"""One `nopad train` configuration in nopad, and in the library that the model came from.

torchvision and transformers get the same batches. YOLOv5 gets its own trainer and recipe, at the
same size, epochs and batch size, from the `.pt` file next to the ONNX file of --weights. NOPAD_DATA
names the directory of the datasets. Other args go to `nopad train`.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from harness import (
    Timing,
    make_parser,
    print_header,
    print_row,
    set_up_benchmark,
)
from nopad import Detector, to_torchvision
from nopad._data.labels import read_labels
from nopad._evaluation.metrics import evaluate_detector
from nopad._models.targets import MASK_WINDOWS
from nopad._serialization.onnx_import import is_onnx
from nopad._training.masks import expand_masks
from nopad._training.options import TrainOptions
from nopad._training.run_builder import RunBuilder
from nopad._utils.distributed import DistributedContext
from workload import to_transformers_labels
from yolov5_trainer import train_yolov5

METRICS = ("AP", "AP50", "mask_AP", "mask_AP50")
# Each dataset's image directory, training annotations and validation annotations.
DATASETS = {
    "pennfudan": ("images", "train.json", "val.json"),
    "bccd": ("JPEGImages", "ImageSets/Main/train.txt", "ImageSets/Main/val.txt"),
    "coco": ("images", "instances_train.json", "instances_val.json"),
}
COCO_CLASSES, COCO_IMAGE_COUNT = ("person", "bottle", "car", "chair", "book"), 135


class TorchvisionBaseline(torch.nn.Module):
    """torchvision's forward pass on the wrapped model's layers, in channels-last format."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        torchvision_model: Any = to_torchvision(model)
        for name, module in model.named_children():
            setattr(torchvision_model, name, module)
        torchvision_model.transform._skip_resize = True  # the data loader has resized the images
        self.model: Any = torchvision_model
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Any, targets: Any) -> Any:
        for image, target in zip(images, targets, strict=True):
            if MASK_WINDOWS in target:
                target["masks"] = expand_masks(
                    target["masks"], target.pop(MASK_WINDOWS), image.shape[1:]
                )
        return self.model([image / 255 for image in images], targets)


class TransformersBaseline(torch.nn.Module):
    """The wrapped transformers model on padded and masked batches, in channels-last format."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.source = model.source.to(memory_format=torch.channels_last)
        self.mean = torch.tensor(model.transform.image_mean)
        self.std = torch.tensor(model.transform.image_std)

    def forward(self, images: Any, targets: Any) -> Any:
        pixels = images.with_values((images.values / 255 - self.mean) / self.std).to_padded()
        mask = images.with_values(torch.ones(len(images.values), 1)).to_padded()[:, 0].long()
        labels = to_transformers_labels(targets, images.sizes)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return {"loss": self.source(pixels, mask, labels=labels).loss}


def write_coco_subset(path: Path, directory: Path, max_images: int | None = None) -> Path:
    """Write the annotations of COCO_CLASSES, for the first `max_images` images that have any."""
    coco = json.loads(path.read_text())
    categories = [category for category in coco["categories"] if category["name"] in COCO_CLASSES]
    category_ids = {category["id"] for category in categories}
    annotations = [entry for entry in coco["annotations"] if entry["category_id"] in category_ids]
    annotated_ids = {entry["image_id"] for entry in annotations}
    images = [image for image in coco["images"] if image["id"] in annotated_ids][:max_images]
    image_ids = {image["id"] for image in images}
    annotations = [entry for entry in annotations if entry["image_id"] in image_ids]
    subset = {"images": images, "categories": categories, "annotations": annotations}
    (directory / path.name).write_text(json.dumps(subset))
    return directory / path.name


def train_and_evaluate(
    dataset: str, train_args: list[str], is_baseline: bool, seed: int, thread_count: int
) -> tuple[float, dict[str, Any]]:
    """Return the seconds from reading the labels to the last checkpoint, and the metrics."""
    torch.set_num_threads(thread_count)
    root = Path(os.environ["NOPAD_DATA"], dataset)
    images, train_path, val_path = (root / name for name in DATASETS[dataset])
    ranks, parser = DistributedContext(torch.device("cpu")), argparse.ArgumentParser()
    TrainOptions.add_flags(parser)
    with tempfile.TemporaryDirectory() as output, redirect_stdout(sys.stderr):
        if dataset == "coco":
            train_path = write_coco_subset(train_path, Path(output), COCO_IMAGE_COUNT)
            val_path = write_coco_subset(val_path, Path(output))
        paths = [f"--output={output}", f"--images={images}", f"--annotations={train_path}"]
        args = parser.parse_args([*train_args, "--val-fraction=0", f"--seed={seed}", *paths])
        start_time = time.perf_counter()
        run = RunBuilder(TrainOptions.from_keywords(vars(args)), ranks).build()
        model: Any = run.trainer.model
        config = run.config
        if is_baseline and is_onnx(args.weights):
            weights, labels = Path(args.weights).with_suffix(".pt"), read_labels(train_path, images)
            seconds, model = train_yolov5(
                weights,
                labels,
                Path(output),
                config.max_size,
                config.epochs,
                seed,
                config.batch_size,
            )
        else:
            if is_baseline:
                baseline_type = (
                    TransformersBaseline if hasattr(model, "source") else TorchvisionBaseline
                )
                run.trainer.module = baseline_type(model)
                model.size_divisible = 32  # evaluate with torchvision's rounding
            run.train()
            seconds = time.perf_counter() - start_time
        return seconds, evaluate_detector(
            Detector(model), read_labels(val_path, images), ranks
        ).means


def main() -> None:
    parser = make_parser(__doc__, repeat_count=3)
    parser.add_argument("--set", choices=DATASETS, default="pennfudan")
    parser.add_argument("--no-baseline", action="store_true")
    args, train_args = parser.parse_known_args()
    train_args = train_args or ["--arch", "maskrcnn_resnet18_small"]
    set_up_benchmark(args)
    names = ["nopad"] if args.no_baseline else ["nopad", "baseline"]
    timings = {name: Timing([]) for name in names}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for seed in range(args.rounds):
        for name in names:
            is_baseline = name == "baseline"
            os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(is_baseline))
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                arguments = (args.set, train_args, is_baseline, seed, args.threads)
                seconds, metrics = pool.submit(train_and_evaluate, *arguments).result()
            timings[name].seconds.append(seconds)
            results[name].append(metrics)
    keys = [key for key in METRICS if key in results["nopad"][0]]
    print_header(f"{args.rounds} seeds", "seconds", "nopad's speedup", *keys)
    for name, timing in timings.items():
        columns = [[metrics[key] for metrics in results[name]] for key in keys]
        cells = (f"{statistics.fmean(x):.3f} ({min(x):.3f}-{max(x):.3f})" for x in columns)
        print_row(name, timing.format(1), timing.format_ratio(timings["nopad"]), *cells)


if __name__ == "__main__":
    main()
