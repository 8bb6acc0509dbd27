"""Transformer detectors in float32, compared with the transformers library.

DETR has its COCO weights. The others have random weights, which take the same time. If NOPAD_DATA
names a directory with coco/, the effect of padding on the results is measured too.
"""

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torchvision.io import decode_image

import nopad
from harness import (
    Run,
    benchmark_interleaved,
    make_parser,
    print_header,
    print_row,
    print_timings,
    set_up_benchmark,
)
from workload import (
    REFERENCE_BATCH,
    group_images,
    make_targets,
    make_uint8_images,
    to_transformers_labels,
)

DETR = "facebook/detr-resnet-50"
BASELINES = ("tuned, loop", "default, loop", "default, padded")


def load_detr() -> tuple[Any, Any]:
    model = hf.DetrForObjectDetection.from_pretrained(DETR)
    return model, hf.AutoImageProcessor.from_pretrained(DETR)


def get_random_model_builders() -> dict[str, Callable[[], tuple[Any, Any]]]:
    def build_model(config: Any, processor: Any) -> tuple[Any, Any]:
        config.num_labels = 80
        return hf.AutoModelForObjectDetection.from_config(config).eval(), processor

    widths, rt_detr_processor = [64, 128, 256, 512], hf.RTDetrImageProcessor()
    resnet18 = hf.RTDetrResNetConfig(
        depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4]
    )
    resnet18_options = {
        "backbone_config": resnet18,
        "encoder_in_channels": widths[1:],
        "hidden_expansion": 0.5,
        "decoder_layers": 3,
    }
    dinov2 = hf.RfDetrDinov2Config(
        hidden_size=384,
        num_attention_heads=6,
        patch_size=14,
        image_size=518,
        num_windows=4,
        out_indices=[2, 5, 8, 11],
    )
    return {
        "Deformable DETR ResNet-50": lambda: build_model(
            hf.DeformableDetrConfig(), hf.DeformableDetrImageProcessor()
        ),
        "RT-DETR ResNet-50": lambda: build_model(hf.RTDetrConfig(), rt_detr_processor),
        "RT-DETRv2 ResNet-18": lambda: build_model(
            hf.RTDetrV2Config(**resnet18_options), rt_detr_processor
        ),
        "D-FINE HGNetV2-B4": lambda: build_model(hf.DFineConfig(), rt_detr_processor),
        "RF-DETR base": lambda: build_model(
            hf.RfDetrConfig(backbone_config=dinov2),
            hf.RfDetrImageProcessor(size={"height": 560, "width": 560}),
        ),
    }


class Baseline:
    """A copy of a transformers model, set up as one of BASELINES for a list of images."""

    def __init__(self, model: Any, processor: Any, name: str, images: list[Tensor]) -> None:
        self.memory_format = torch.channels_last if "tuned" in name else torch.contiguous_format
        self.model = deepcopy(model).to(memory_format=self.memory_format)
        self.processor, self.images = processor, images
        self.groups = group_images(images, "loop" if "loop" in name else "padded")

    def forward_group(self, group: list[int], **kwargs: object) -> Any:
        inputs = self.processor([self.images[i] for i in group], return_tensors="pt")
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=self.memory_format)
        return self.model(**inputs, **kwargs)

    @torch.inference_mode()
    def detect_objects(self) -> list[Any]:
        results = []
        for group in self.groups:
            sizes = [self.images[i].shape[1:] for i in group]
            outputs = self.forward_group(group)
            results += self.processor.post_process_object_detection(outputs, 0, sizes)
        return results


def make_training_step(source: Any, processor: Any, name: str, images: list[Tensor]) -> Run:
    """Return a training step on the reference batch, for "nopad" or one of BASELINES."""
    baseline = Baseline(source, processor, name, images)
    model = (
        nopad.from_transformers(baseline.model, processor) if name == "nopad" else baseline.model
    )
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    # With a learning rate of zero, every step does the same work.
    optimizer = torch.optim.AdamW(parameters, lr=0, fused=True)
    targets = make_targets(REFERENCE_BATCH)
    labels = to_transformers_labels(targets, REFERENCE_BATCH)

    def run_step() -> None:
        optimizer.zero_grad()
        if name == "nopad":
            torch.stack(list(model(images, targets).values())).sum().backward()
        else:
            for group in baseline.groups:
                baseline.forward_group(group, labels=[labels[i] for i in group]).loss.backward()
        optimizer.step()

    return run_step


def report_padding_effect(model: Any, processor: Any) -> None:
    """Compare each query in a padded batch of eight with the same query in an unbatched call."""
    paths = sorted(Path(os.environ["NOPAD_DATA"], "coco").rglob("*.jpg"))[:16]
    box_shifts, score_changes = [], []
    for start in range(0, len(paths), 8):
        images = [decode_image(str(path), "RGB") for path in paths[start : start + 8]]
        results = (
            Baseline(model, processor, name, images).detect_objects() for name in BASELINES[1:]
        )
        for unbatched, padded in zip(*results, strict=True):
            is_confident = unbatched["scores"] > 0.5
            box_shifts.append((unbatched["boxes"] - padded["boxes"]).abs().amax(1)[is_confident])
            score_changes.append((unbatched["scores"] - padded["scores"]).abs()[is_confident])
    title = f"{sum(map(len, box_shifts))} detections over 0.5, in {len(paths)} images"
    print_header(title, "median", "90%", "max")
    for name, values in (("Box shift, px", box_shifts), ("Score change", score_changes)):
        quantiles = torch.cat(values).quantile(torch.tensor([0.5, 0.9, 1]))
        print_row(name, *(f"{value:.3g}" for value in quantiles))


def main() -> None:
    parser = make_parser(__doc__, repeat_count=3)
    tables = ["inference", "training", "models", "padding"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES)
    args = set_up_benchmark(parser.parse_args())
    model, processor = load_detr()
    images = make_uint8_images(REFERENCE_BATCH)
    if "inference" in args.tables:
        runs: dict[str, Run] = {"nopad": partial(nopad.Detector(DETR), images)}
        for name in args.baselines:
            runs[name] = Baseline(model, processor, name, images).detect_objects
        print_timings("DETR, inference", benchmark_interleaved(runs, args.rounds))
    if "training" in args.tables:
        runs = {
            name: make_training_step(model, processor, name, images)
            for name in ("nopad", *args.baselines)
        }
        print_timings("DETR, training step", benchmark_interleaved(runs, args.rounds))
    if "padding" in args.tables and "NOPAD_DATA" in os.environ:
        report_padding_effect(model, processor)
    if "models" in args.tables:
        print_header("One 480x640 image", "nopad, ms", "transformers, tuned, ms", "speedup")
        for name, build_model in {
            "DETR ResNet-50": load_detr,
            **get_random_model_builders(),
        }.items():
            model, processor = build_model()
            baseline = Baseline(model, processor, BASELINES[0], images[:1])
            detector = nopad.Detector(nopad.from_transformers(model, processor))
            runs = {"nopad": partial(detector, images[:1]), "baseline": baseline.detect_objects}
            actual, reference = benchmark_interleaved(runs, args.rounds).values()
            print_row(name, actual.format(), reference.format(), reference.format_ratio(actual))


if __name__ == "__main__":
    main()
