"""Checks that a resumed run has the settings that its checkpoint records."""

import hashlib
import sys
from dataclasses import fields
from pathlib import Path

from nopad._training.checkpoint import Checkpoint, encode_fields
from nopad._training.config import TrainConfig
from nopad._training.options import TrainOptions

# These checkpoint keys hold hashes or internal values, so errors print this text, not the values.
OPAQUE_KEYS = {
    "annotations": "the boxes of --annotations have changed",
    "outlines": "the masks or keypoints of --annotations have changed",
    "category_ids": "the category ids of --annotations have changed",
    "validation": "the validation set of --val-annotations or --val-fraction has changed",
    "replaced_losses": "the model had other losses; pass the same model to nopad.train",
    "has_transform": "the transform of nopad.train was added or removed",
}


def compute_weights_digest(weights: str) -> str | None:
    """Return the SHA-256 that identifies the file `weights`, or None if it is not a file."""
    if not Path(weights).is_file():
        return None
    with Path(weights).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_initial_model(checkpoint: Checkpoint, options: TrainOptions) -> None:
    """Raise ValueError if --arch, --backbone or --weights is given and is not the saved value."""
    saved = checkpoint.config
    if saved.weights is None:
        return
    if options.arch and options.arch != saved.arch:
        raise _make_error(checkpoint, _describe_change("arch", saved.arch, options.arch))
    if options.backbone and options.backbone != saved.backbone:
        change = _describe_change("backbone", saved.backbone, options.backbone)
        raise _make_error(checkpoint, change)
    if not options.weights:
        return
    digest = saved.weights_digest and compute_weights_digest(options.weights)
    if digest and digest != saved.weights_digest:
        change = f"--weights was {saved.weights}, and {options.weights} now has other contents"
        raise _make_error(checkpoint, change)
    if not digest and options.weights != saved.weights:
        raise _make_error(checkpoint, _describe_change("weights", saved.weights, options.weights))


def check_config_unchanged(checkpoint: Checkpoint, config: TrainConfig) -> None:
    """Raise ValueError for a changed setting. Only the epoch and thread counts may change."""
    saved, current = encode_fields(checkpoint.config), encode_fields(config)
    changed_keys = [key for key in saved if saved[key] != current[key]]
    for key in changed_keys:
        if key in checkpoint.unknown_keys or key == "epochs":
            continue
        if key != "threads":
            change = OPAQUE_KEYS.get(key) or _describe_change(key, saved[key], current[key])
            raise _make_error(checkpoint, change)
        print(
            f"The run had {saved[key]} threads and now has {current[key]}, so its weights may "
            "differ from those of an uninterrupted run by rounding.",
            file=sys.stderr,
        )
    state = checkpoint.state
    epochs_started = state.epoch + 1 if state.step else state.epoch
    if config.epochs < epochs_started:
        change = f"--epochs is {config.epochs}, but epoch {epochs_started} was reached"
        raise _make_error(checkpoint, change)


def _describe_change(key: str, saved: object, current: object) -> str:
    is_flag = any(option.name == key for option in fields(TrainOptions))
    name = "--" + key.replace("_", "-") if is_flag else f'the setting "{key}"'
    saved, current = ("not given" if value is None else value for value in (saved, current))
    return f"{name} was {saved}, and is now {current}"


def _make_error(checkpoint: Checkpoint, change: str) -> ValueError:
    return ValueError(f"cannot resume from {checkpoint.path}: {change}")
