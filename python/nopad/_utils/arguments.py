"""Validates the values of flags and keywords, and declares the flags that commands share."""

import argparse
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import torch

from nopad import _C
from nopad._data.labels.yolo_metadata import read_document
from nopad._engine import PRECISIONS

MAX_SIZE_HELP = "the longest side (default: the model's, or 4 times --min-size if that is more)"

Number = TypeVar("Number", int, float)


class InvalidValueError(ValueError, argparse.ArgumentTypeError):
    """The second base class makes argparse print the message."""


class FlagContainer(Protocol):
    """An argument parser, or one of its groups."""

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action: ...


@dataclass(frozen=True)
class Flag:
    """An option that is both a command-line flag and a Python keyword."""

    parse: Callable[..., object]  # converts a string or Python value; `bool` means store_true
    metavar: str | None = None
    help: str = ""
    nargs: Literal["+", "*", "?"] | None = None
    const: float | None = None  # with nargs="?", the value of the bare flag and of True
    is_repeatable: bool = False

    def add_to(self, parser: FlagContainer, name: str, default: object = None) -> argparse.Action:
        flag = "--" + name.replace("_", "-")
        if self.parse is bool:
            return parser.add_argument(flag, action="store_true", help=self.help)
        return parser.add_argument(
            flag,
            action="append" if self.is_repeatable else "store",
            type=self.parse,
            nargs=self.nargs,
            const=self.const,
            default=default,
            metavar=self.metavar,
            help=self.help if default is None else f"{self.help} (default: {default})".lstrip(),
        )

    def convert(self, value: object) -> object:
        """Validate the value of the keyword. A list option also accepts a single element."""
        if self.nargs == "?" and isinstance(value, bool):
            return self.const if value else None
        if self.nargs in ("+", "*") or self.is_repeatable:
            return list(map(self.parse, value if isinstance(value, list | tuple) else [value]))
        return self.parse(value)


@dataclass(frozen=True)
class Choice:
    names: Collection[str]

    def __call__(self, value: str | torch.dtype) -> str:
        name = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        if name not in self.names:
            raise InvalidValueError(f"must be among {', '.join(self.names)}, got {value!r}")
        return name


@dataclass(frozen=True)
class _NumberParser(Generic[Number]):
    number_type: type[Number]
    expected: str
    is_in_range: Callable[[float], bool]

    def __call__(self, value: str | Number) -> Number:
        try:
            # `operator.index` rejects a float, which `int` would truncate.
            is_direct = self.number_type is float or isinstance(value, str)
            number = self.number_type(value if is_direct else operator.index(value))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            number = None
        if number is None or isinstance(value, bool):
            raise InvalidValueError(f"must be of type {self.number_type.__name__}, got {value!r}")
        if not self.is_in_range(number):
            raise InvalidValueError(f"must be {self.expected}, got {value}")
        return number


_POSITIVE = ("positive and under 2^31", lambda number: 0 < number < 2**31)
_NON_NEGATIVE = ("0 or more and under 2^31", lambda number: 0 <= number < 2**31)
parse_positive_int = _NumberParser(int, *_POSITIVE)
parse_positive_float = _NumberParser(float, *_POSITIVE)
parse_non_negative_int = _NumberParser(int, *_NON_NEGATIVE)
parse_non_negative_float = _NumberParser(float, *_NON_NEGATIVE)
parse_fraction = _NumberParser(float, "between 0 and 1", lambda number: 0 < number < 1)


def _parse_device(value: str | torch.device) -> torch.device:
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return torch.device(Choice(["cpu", "cuda", *gpu_names] if gpu_names else ["cpu"])(str(value)))


DATA = Flag(
    Path,
    "PATH",
    "a YOLO data.yaml, or the directory of a Roboflow, CVAT, Label Studio, COCO or VOC export",
)
SKIP_BAD_FILES = Flag(bool, help="continue without the images that cannot be read")
CROWDS_AS_OBJECTS = Flag(
    bool, help="treat crowds (such as CVAT's brush masks) and VOC's difficult objects as objects"
)
TILE = Flag(
    parse_non_negative_int,
    "N",
    "split larger images into tiles of this size, or 0 for none (default: the model's)",
)
DETECTIONS_PER_IMAGE = Flag(parse_positive_int, "N", "(default: the model's)")
DEVICE = Flag(_parse_device, help="cpu, cuda or cuda:N")


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help="a model file, a YOLO's ONNX file, a torchvision COCO model such as "
        "fasterrcnn_resnet50_fpn, or a Hub name or directory of transformers such as "
        "facebook/detr-resnet-50 (default: a small person detector)",
    )


def add_precision_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="exact",
        help="exact (default), fast for 16-bit matrix multiplication, or int8 for the most speed",
    )


def add_tile_flags(parser: argparse.ArgumentParser) -> None:
    TILE.add_to(parser, "tile")
    DETECTIONS_PER_IMAGE.add_to(parser, "detections_per_image")


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    DEVICE.add_to(parser, "device", "cpu")


def get_model_path(model: object) -> Path:
    """Return the file that `model` is read from, which an output must not overwrite."""
    return Path(model) if isinstance(model, str | Path) else _C.default_model_path()


def read_class_names(values: list[str]) -> list[str]:
    """Return the names in `values` or, if `values` is one class list file, those in that file."""
    return _C.resolve_class_names(values, read_yaml_names)


def read_yaml_names(file: Path) -> list[tuple[str, str]] | None:
    """Implement `ReadYamlNames` of detection/app/class_list.h with PyYAML."""
    if (document := read_document(file)) is None:
        return None
    names = document["names"]
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{file}: names must be a list or a mapping of strings")
    return [(str(class_id), name) for class_id, name in names.items()]
