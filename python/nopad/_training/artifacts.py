"""Writes a run's settings.yaml, epochs.csv, report.html and samples.jpg."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml
from PIL import Image

from nopad import _C
from nopad._data.labels.file_search import SAMPLES_FILE_NAME
from nopad._evaluation.evaluation import REPORT_FILE
from nopad._evaluation.metrics import Evaluation
from nopad._evaluation.report import REPORT_PREFIX, encode_csv, render_report, update_history
from nopad._images.drawing import draw
from nopad._images.files import encode_jpeg
from nopad._models.model import Model
from nopad._models.targets import MASK_WINDOWS
from nopad._serialization.atomic_write import write_atomic
from nopad._training.batches import Batch
from nopad._training.loader import DetectionDataset, Target
from nopad._utils.outputs import is_absent_or_starts_with

_SETTINGS_FILE, _EPOCHS_FILE = "settings.yaml", "epochs.csv"
SAMPLE_COUNT = 12

_GRID_COLUMNS, _CELL_SIZE, _MASK_SIZE = 4, 400, 28
_FILE_PREFIXES = {  # An existing file is overwritten only if it starts with its prefix.
    _SETTINGS_FILE: "# The settings of this run of nopad train.\n",
    _EPOCHS_FILE: "epoch,steps,",
    REPORT_FILE: REPORT_PREFIX,
}


class RunArtifacts:
    def __init__(self, directory: Path) -> None:
        self._directory, self._protected_names = directory, []
        for name in (*_FILE_PREFIXES, SAMPLES_FILE_NAME):
            if not _can_overwrite(path := directory / name):
                self._protected_names.append(name)
                print(f"{path} is not from this run, so it is not overwritten.", file=sys.stderr)

    def write_settings(self, settings: dict[str, object]) -> None:
        text = yaml.safe_dump(settings, allow_unicode=True, default_flow_style=None)
        self._write(_SETTINGS_FILE, (_FILE_PREFIXES[_SETTINGS_FILE] + text).encode())

    def write_epochs(self, epoch_rows: Sequence[dict[str, float]]) -> None:
        if not epoch_rows:
            return
        self._write(_EPOCHS_FILE, encode_csv(epoch_rows))
        if has_report(self._directory):  # add this epoch to the report's training curves
            page = (self._directory / REPORT_FILE).read_bytes()
            self._write(REPORT_FILE, update_history(page, epoch_rows))

    def write_report(self, evaluation: Evaluation, title: str) -> None:
        self._write(REPORT_FILE, render_report(evaluation, title))

    def write_samples(self, dataset: DetectionDataset, samples: Batch, model: Model) -> None:
        """Draw a grid of augmented samples with their targets, which reveals wrong labels."""
        column_count = min(_GRID_COLUMNS, len(samples))
        row_count = math.ceil(len(samples) / _GRID_COLUMNS)
        grid = Image.new("RGB", (_CELL_SIZE * column_count, _CELL_SIZE * row_count), "white")
        for index, sample in enumerate(samples):
            pixels, target = dataset[sample]
            _, height, width = pixels.shape
            if MASK_WINDOWS in target:
                target["box_masks"] = _crop_masks(target, (height, width))
            if "keypoints" in target:  # a crop may leave keypoints outside the image
                target["keypoints"][..., :2].clamp_(torch.zeros(2), torch.tensor([width, height]))
            skeleton = model.skeleton if "keypoints" in target else ()
            channels = pixels[:3] if len(pixels) >= 3 else pixels[:1]  # shown as RGB or gray
            image = draw(channels, target, model.class_names or (), skeleton=skeleton)
            image.thumbnail((_CELL_SIZE - 8, _CELL_SIZE - 8))
            row, column = divmod(index, _GRID_COLUMNS)
            left = column * _CELL_SIZE + (_CELL_SIZE - image.width) // 2
            top = row * _CELL_SIZE + (_CELL_SIZE - image.height) // 2
            grid.paste(image, (left, top))
        self._write(SAMPLES_FILE_NAME, _C.add_nopad_marker(encode_jpeg(grid)))

    def _write(self, name: str, contents: bytes) -> None:
        if name not in self._protected_names:
            write_atomic(self._directory / name, contents, durable=False)


def _crop_masks(target: Target, size: tuple[int, int]) -> torch.Tensor:
    """Crop each mask to its box, as the loss does. Full-size masks could take gigabytes."""
    offsets, indices = [0, len(target["boxes"])], torch.arange(len(target["boxes"]))
    args = (size, target["boxes"], offsets, indices, _MASK_SIZE, target[MASK_WINDOWS], offsets)
    cropped: torch.Tensor = torch.ops.nopad.crop_masks([target["masks"]], *args)
    return cropped


def _can_overwrite(file: Path) -> bool:
    if file.name == SAMPLES_FILE_NAME:
        return not file.exists() or _C.has_nopad_marker(file)
    return is_absent_or_starts_with(file, _FILE_PREFIXES[file.name])


def has_report(directory: Path) -> bool:
    return (directory / REPORT_FILE).exists() and _can_overwrite(directory / REPORT_FILE)
