"""Writes small YOLO datasets, and records the inputs of each training step."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from commands import run_nopad
from nopad._training.trainer import Trainer
from tiny_yolo import TinyYolo, export_onnx

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY_YOLO = FIXTURES / "version_3_yolo_detect.safetensors"
BOX = "0.3 0.5 0.4 0.6"  # in YOLO's format: center x, center y, width, height


def make_sample_image(seed, size=(48, 64)):
    """Return a smooth random image of `size` (height, width), different for each `seed`."""
    pixels = np.random.RandomState(seed).randint(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR)


def write_dataset(directory, label_texts, names=("part",), size=(48, 64), first_seed=0, **keys):
    """Write an image for each text of YOLO labels, and a data.yaml with any further `keys`."""
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index, text in enumerate(label_texts):
        make_sample_image(first_seed + index, size).save(directory / f"images/{index}.png")
        (directory / f"labels/{index}.txt").write_text(text)
    document = {"train": "images", "names": list(names)} | keys
    (directory / "data.yaml").write_text(yaml.safe_dump(document))
    return directory / "data.yaml"


def write_released_dataset(directory):
    """Write the checkpoint fixtures' data: left and right classes, a rare class, duplicates."""
    labels = [f"{index % 2} {BOX}" for index in range(9)] + [f"2 {BOX}"]
    data = write_dataset(directory, labels, ("turn_left", "turn_right", "stop"), size=(80, 80))
    for original, copy in ((0, 4), (1, 5), (2, 6), (3, 7)):
        shutil.copy(directory / f"images/{original}.png", directory / f"images/{copy}.png")
    return data


def export_rectangular_yolo(file, size=(64, 160)):
    return export_onnx(TinyYolo(), file, torch.rand(1, 3, *size))


@dataclass
class RecordedRun:
    stdout: str = ""
    stderr: str = ""
    files: list = field(default_factory=list)
    sizes: list = field(default_factory=list)
    targets: list = field(default_factory=list)


def record_run(*flags, optimize=True):
    """Run `nopad train`. Without `optimize`, steps are only recorded."""
    run, step = RecordedRun(), Trainer.step

    def record_step(trainer, images, targets, lr, files):
        run.files += files
        run.sizes += [tuple(size) for size in images.sizes]
        run.targets += targets
        return step(trainer, images, targets, lr, files) if optimize else {"loss": 1.0}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", record_step)
        patch.setattr("nopad._evaluation.plots._render_svg", lambda *_: "")  # plotting is slow
        result = run_nopad("train", *flags)
    assert result.returncode == 0, result.stderr
    run.stdout, run.stderr = result.stdout, result.stderr
    return run
