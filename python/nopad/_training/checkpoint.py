"""Reads and writes the file that --resume needs. docs/model-format.md describes its format."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nopad import _C
from nopad._models.model import Model
from nopad._serialization.atomic_write import write_atomic
from nopad._serialization.files import check_runnable, rebuild_model
from nopad._serialization.query import IncompatibleModelError
from nopad._serialization.torch_files import read_torch_file
from nopad._training.config import TrainConfig
from nopad._training.ema import EmaState
from nopad._training.trainer import Trainer

CHECKPOINT_FORMAT, _VERSION = "nopad-checkpoint", 2


def _map_keys(unchanged_keys: str, **field_by_key: str) -> dict[str, str]:
    return {key: key for key in unchanged_keys.split()} | field_by_key


# These map each key in the file to a field of TrainConfig or TrainState. Keys must never change.
CONFIG_FIELDS = _map_keys(
    "epochs batch_size batch_pixels lr weight_decay schedule warm_up min_size max_size augment "
    "precision seed tile ema freeze has_transform fixed_size size_multiple antialias "
    "replaced_losses detections_per_image white size_divisible "
    "arch weights weights_digest backbone",
    fits_in="letterbox_size",
    has_canvas="has_static_shape",
    backbone_rate="backbone_lr_scale",
    largest_gradient="max_grad_norm",
    classes="class_names",
    category_ids="category_ids",
    annotations="box_digest",
    outlines="mask_keypoint_digest",
    validation="validation_digest",
    processes="process_count",
    threads="thread_count",
)
STATE_FIELDS = _map_keys(
    "epoch step steps_taken best_score best_epoch score_threshold",
    epochs="epoch_rows",
    tally="epoch_totals",
)


@dataclass
class TrainState:
    """The progress of a run. `epoch` and `step` count from 0 and identify the next step."""

    epoch: int = 0
    step: int = 0  # within the epoch; after its last step, only validation remains
    steps_taken: int = 0
    best_score: float = -1.0  # the best validation AP; negative before the first validation
    best_epoch: int | None = None  # counts from 1
    epoch_rows: list[dict[str, float]] = field(default_factory=list)  # the rows of epochs.csv
    epoch_totals: dict[str, float] = field(default_factory=dict)  # sums over this epoch's steps
    score_threshold: float | None = None  # maximizes validation F1; None until validated

    def record_step(self, loss: float, lr: float, image_count: int, seconds: float) -> None:
        self.step, self.steps_taken = self.step + 1, self.steps_taken + 1
        self.score_threshold = None
        increments = {"steps": 1, "loss": loss, "images": image_count, "seconds": seconds}
        totals = {key: self.epoch_totals.get(key, 0) + value for key, value in increments.items()}
        self.epoch_totals = totals | {"lr": lr}

    def summarize_epoch(self) -> dict[str, float]:
        if not (totals := self.epoch_totals):
            return {}
        return {
            "loss": totals["loss"] / totals["steps"],
            "lr": totals["lr"],
            "images_per_second": totals["images"] / totals["seconds"],
        }


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    model: Model
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    ema: EmaState | None
    state: TrainState
    config: TrainConfig
    keywords: dict[str, Any]  # from `TrainOptions.to_keywords`
    unknown_keys: set[str]  # the keys of `CONFIG_FIELDS` that --resume must not compare
    upgrade_warnings: list[str]


def encode_fields(record: TrainConfig | TrainState) -> dict[str, object]:
    """Return the fields of `record` under their stored keys."""
    field_names = CONFIG_FIELDS if isinstance(record, TrainConfig) else STATE_FIELDS
    return {key: getattr(record, name) for key, name in field_names.items()}


def write_checkpoint(
    path: Path,
    trainer: Trainer,
    state: TrainState,
    config: TrainConfig,
    keywords: dict[str, object],
) -> None:
    file = trainer.export_training_weights()
    check_runnable(file)
    contents = {
        "format": CHECKPOINT_FORMAT,
        "format_version": _VERSION,
        "model": {"metadata": file.metadata, "tensors": file.tensors},
        "optimizer": trainer.optimizer.state_dict(),
        "scaler": trainer.scaler.state_dict(),
        "position": encode_fields(state),
        "settings": encode_fields(config),
        "flags": keywords,
        "average": trainer.ema and trainer.ema.state_dict(),
    }
    if config.has_legacy_defaults:
        contents["legacy_defaults"] = True
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_atomic(path, buffer.getvalue())


def read_checkpoint(path: Path) -> Checkpoint:
    contents = _read_contents(path)
    with _report_corruption(path):
        train_state, settings = contents["position"], contents["settings"]
        config = {name: settings[key] for key, name in CONFIG_FIELDS.items()}
        return Checkpoint(
            path,
            rebuild_model(
                _C.ModelFile(contents["model"]["metadata"], contents["model"]["tensors"])
            ),
            contents["optimizer"],
            contents["scaler"],
            contents["average"],
            TrainState(**{name: train_state[key] for key, name in STATE_FIELDS.items()}),
            TrainConfig(**config, has_legacy_defaults=contents.get("legacy_defaults", False)),
            contents["flags"],
            contents["unknown_keys"],
            contents["upgrade_warnings"],
        )


def read_recorded_keywords(path: Path) -> dict[str, object]:
    """Return `Checkpoint.keywords` without building the model, or {} if there is no file."""
    return dict(_read_contents(path)["flags"]) if path.exists() else {}


def _read_contents(path: Path) -> dict[str, Any]:
    contents = read_torch_file(path)
    if not isinstance(contents, dict) or contents.get("format") != CHECKPOINT_FORMAT:
        raise ValueError(f"{path}: not a checkpoint of nopad train")
    if (version := contents.get("format_version")) not in (1, _VERSION):
        raise ValueError(f"{path}: checkpoint format version {version} needs a newer nopad")
    contents |= {"unknown_keys": set(), "upgrade_warnings": []}
    if version == 1:
        with _report_corruption(path):
            upgrade_checkpoint(contents)
    return contents


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except IncompatibleModelError as error:
        raise ValueError(f"{path}: {error}") from error
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise ValueError(f"{path}: truncated, corrupt or incomplete: {error}") from error


def upgrade_checkpoint(contents: dict[str, Any]) -> None:
    """Convert version 1 `contents` to version 2 in place. Older releases wrote fewer keys."""
    warn, flags = contents["upgrade_warnings"].append, contents.setdefault("flags", {})
    contents.setdefault("average", None)

    train_state = contents["position"]
    train_state = contents["position"] = encode_fields(TrainState()) | train_state
    if train_state["best_epoch"] is None and train_state["best_score"] >= 0:
        train_state["best_epoch"] = train_state["epoch"]

    # A release that lacked one of these settings always trained with this value.
    settings = {"tile": None, "ema": None, "freeze": None, "has_transform": False}
    settings = settings | {"backbone_rate": 1, "largest_gradient": 10} | contents["settings"]
    unknown_keys = contents["unknown_keys"] = CONFIG_FIELDS.keys() - settings.keys()
    contents["settings"] = dict.fromkeys(unknown_keys) | settings
    if "weights" in unknown_keys:
        warn("--arch, --weights and the validation set are not recorded, so they are not compared")

    # Old runs resized to max_size and ignored a rectangular letterbox, so inference must match.
    metadata = contents["model"]["metadata"]
    config = json.loads(metadata["config"])
    transform = config["transform"]
    is_rectangular = len(set(transform.get("fits_in", ()))) > 1
    if "fits_in" in unknown_keys and is_rectangular and "canvas_size" not in transform:
        del transform["fits_in"]
        metadata["config"] = json.dumps(config)
        warn(f"the model now detects at its training size, a long side of {settings['max_size']}")

    if settings.get("defaults_version", 1) == 1:
        # The run predates the automatic validation split and the automatic detection limit.
        contents["legacy_defaults"] = True
        flags["val_fraction"] = flags.get("val_fraction") or 0.0
        unknown_keys.add("detections_per_image")
    if not settings.get("reconciles_labels"):
        unknown_keys |= {"annotations", "outlines", "validation"}  # the dataset digests
        train_state |= {"step": 0, "tally": {}}  # "tally" is `TrainState.epoch_totals`
        warn(
            "duplicate labels are now merged, and class lists matched by name. The labels are not "
            "compared, and the epoch restarts"
        )
