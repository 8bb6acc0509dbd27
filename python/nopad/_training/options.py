"""The options of a run, which are the flags of `nopad train` and the keywords of `nopad.train`."""

# ruff: noqa: RUF009  (`_make_field` returns a `dataclasses.field`)

import argparse
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch

from nopad._data.labels import FORMATS
from nopad._training.architectures import BUILDERS, SMALL_MODELS
from nopad._training.augmentation import AUGMENTATIONS
from nopad._utils import arguments
from nopad._utils.arguments import (
    Choice,
    Flag,
    parse_fraction,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_positive_float,
    parse_positive_int,
)

DEFAULT_VAL_FRACTION = 0.2

_ARCHITECTURES = (*SMALL_MODELS, *BUILDERS)
# Each of these options starts a section of --help.
_SECTION_TITLES = {"data": "data", "arch": "model", "epochs": "training", "output": "run"}


def _make_field(flag: Flag, default: object = None) -> Any:
    return field(default=default, metadata={"flag": flag})


def _parse_val_fraction(value: str | float) -> float:
    return 0.0 if parse_non_negative_float(value) == 0 else parse_fraction(value)


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The user's options. None selects a default that depends on the model or the dataset."""

    data: Path | None = _make_field(arguments.DATA)
    val_fraction: float | None = _make_field(
        Flag(
            _parse_val_fraction,
            "X",
            "validate on this fraction of the training images, sampled by --seed, or 0 for none "
            f"(default: {DEFAULT_VAL_FRACTION} if there is no validation split)",
        )
    )
    images: list[Path] | None = _make_field(Flag(Path, "DIR", is_repeatable=True))
    annotations: list[Path] | None = _make_field(
        Flag(Path, "PATH", f"{FORMATS}; repeat both flags to join datasets", is_repeatable=True)
    )
    val_annotations: Path | None = _make_field(Flag(Path, "PATH", "evaluated after each epoch"))
    val_images: Path | None = _make_field(Flag(Path, "DIR", "(default: the first --images)"))
    classes: list[str] | None = _make_field(
        Flag(str, "NAME", "the categories to learn (default: all)", nargs="+")
    )
    white: int | None = _make_field(
        Flag(parse_positive_int, "N", "full-scale value of images over 8 bits (default: estimated)")
    )
    skip_bad_files: bool = _make_field(arguments.SKIP_BAD_FILES, False)
    crowds_as_objects: bool = _make_field(arguments.CROWDS_AS_OBJECTS, False)

    arch: str | None = _make_field(
        Flag(Choice(_ARCHITECTURES), "NAME", f"{', '.join(_ARCHITECTURES)} (default: the first)")
    )
    backbone: str | None = _make_field(Flag(str, "NAME", "a timm network to replace the ResNet"))
    weights: str | None = _make_field(
        Flag(str, help="imagenet (default), coco, none, a model or ONNX file, or a Hub model")
    )
    min_size: list[int] | None = _make_field(
        Flag(
            parse_positive_int,
            "N",
            "short sides to sample from; inference uses the last (default: the model's)",
            nargs="+",
        )
    )
    max_size: int | None = _make_field(Flag(parse_positive_int, "N", arguments.MAX_SIZE_HELP))
    size_divisible: int | None = _make_field(
        Flag(parse_positive_int, "N", "round image sizes up to a multiple (default: the model's)")
    )
    tile: int | None = _make_field(arguments.TILE)
    detections_per_image: int | None = _make_field(arguments.DETECTIONS_PER_IMAGE)

    epochs: int = _make_field(Flag(parse_positive_int, "N"), 12)
    batch_size: int | None = _make_field(Flag(parse_positive_int, "N", "per process (default: 4)"))
    batch_pixels: int | None = _make_field(
        Flag(parse_positive_int, "N", "pixels per batch and process, in place of --batch-size")
    )
    lr: float | None = _make_field(
        Flag(parse_positive_float, help="AdamW's peak learning rate (default: the model's)")
    )
    weight_decay: float | None = _make_field(
        Flag(parse_non_negative_float, "X", "(default: 0.05, or 1e-4 for a transformer)")
    )
    schedule: str = _make_field(
        Flag(Choice(("cosine", "step", "constant")), "NAME", "cosine, step or constant"), "cosine"
    )
    warm_up: int | None = _make_field(
        Flag(parse_non_negative_int, "STEPS", "(default: 5%% of the steps, up to 500)")
    )
    augment: list[str] | None = _make_field(
        Flag(
            Choice(AUGMENTATIONS),
            "NAME",
            f"any of {', '.join(AUGMENTATIONS)} (default: the model's, with no flip where left and "
            "right matter)",
            nargs="*",
        )
    )
    freeze: list[str] | None = _make_field(
        Flag(str, "MODULE", "modules to freeze, or none; no value means backbone", nargs="*")
    )
    precision: str = _make_field(
        Flag(Choice(("float32", "bfloat16", "float16")), "DTYPE", "float32, bfloat16 or float16"),
        "float32",
    )
    ema: float | None = _make_field(
        Flag(
            parse_fraction,
            "DECAY",
            "evaluate and save a moving average of the weights (default decay: 0.999)",
            nargs="?",
            const=0.999,
        )
    )
    patience: int | None = _make_field(
        Flag(parse_positive_int, "N", "stop after this many epochs without a better validation AP")
    )
    seed: int = _make_field(Flag(parse_non_negative_int, "N"), 0)

    output: Path = _make_field(Flag(Path, "DIR", "the directory for the run's files"), MISSING)
    resume: bool = _make_field(
        Flag(bool, help="continue the run in --output, with its flags"), False
    )
    checkpoint_minutes: float = _make_field(Flag(parse_non_negative_float, "X"), 10.0)
    save_half: bool = _make_field(Flag(bool, help="store weights as float16"), False)
    workers: int | None = _make_field(
        Flag(parse_non_negative_int, "N", "data loader processes (default: 4 on a GPU, or 0)")
    )
    device: torch.device = _make_field(arguments.DEVICE, torch.device("cpu"))

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        """Add a flag for each field. Omitted flags are None, so --resume can use saved values."""
        for option in fields(cls):
            if option.name in _SECTION_TITLES:
                section = parser.add_argument_group(_SECTION_TITLES[option.name])
            is_required = option.default is MISSING
            default = None if is_required else option.default
            action = option.metadata["flag"].add_to(section, option.name, default)
            action.default, action.required = None, is_required

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> Self:
        """Validate and convert `keywords` as their flags would be. None selects the default."""
        values = {}
        for option in fields(cls):
            if (value := keywords.get(option.name)) is not None:
                try:
                    values[option.name] = option.metadata["flag"].convert(value)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{option.name}: {error}") from error
        return cls(**values)

    def to_keywords(self) -> dict[str, object]:
        """Return the keywords that a checkpoint stores for --resume, with absolute paths."""

        def encode(value: object) -> object:
            if isinstance(value, list):
                return list(map(encode, value))
            if isinstance(value, Path):
                return str(value.absolute())
            return str(value) if isinstance(value, torch.device) else value

        omitted = ("arch", "backbone", "weights", "output", "resume")
        return {name: encode(value) for name, value in vars(self).items() if name not in omitted}
