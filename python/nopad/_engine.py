"""The base class of `Detector` and `Network`: options, model loading and pickling."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, cast

import safetensors.torch
import torch

from nopad import _C
from nopad._serialization.assumptions import COCO_NAMES_WARNING, read_assumptions
from nopad._serialization.onnx_import import import_onnx

Precision = Literal["exact", "fast", "int8"]
Native = TypeVar("Native", _C.Detector, _C.Network)
Result = TypeVar("Result")

PRECISIONS = {"exact": _C.Precision.EXACT, "fast": _C.Precision.FAST, "int8": _C.Precision.INT8}


def make_native_options(settings: dict[str, Any]) -> _C.DetectorOptions:
    if (precision := settings["precision"]) not in PRECISIONS:
        raise ValueError(f'precision must be "exact", "fast" or "int8", got {precision!r}')
    options = _C.DetectorOptions(torch.device(settings["device"]))
    options.precision = PRECISIONS[precision]
    for name, value in settings.items():
        # `Detector` resolves `classes` in Python, which has Unicode case folding.
        if name in ("device", "precision", "classes") or (value is None and name != "dtype"):
            continue
        try:
            native_value = _C.parse_channel_order(value) if name == "channel_order" else value
            setattr(options, name, native_value)
        except TypeError:
            raise TypeError(f"invalid type for {name}: {type(value).__name__} {value!r}") from None
    return options


class Engine(Generic[Native]):
    _native_type: type[Native]
    native: Native  # The C++ object.
    settings: dict[str, Any]  # The constructor's keyword arguments. Pickles store these keys.

    def _open(self, model: Path | bytes | _C.ModelFile, options: _C.DetectorOptions) -> None:
        if isinstance(model, _C.ModelFile):
            self.native = self._native_type(model, options)
        elif isinstance(model, bytes):
            self.native = self._native_type.from_memory(model, options)
        else:
            self.native = self._native_type.load(model, options)
            model = model.absolute()
            self._size_and_mtime = _get_size_and_mtime(model)
        self._model = model
        self.model_path = model if isinstance(model, Path) else None

    def _open_onnx(
        self,
        path: Path,
        model_type: Literal["detector", "network"],
        options: _C.DetectorOptions,
        class_names: Sequence[str] | None = None,
    ) -> None:
        file = import_onnx(path, model_type, class_names)
        try:
            self._open(file, options)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.model_path = path.absolute()
        if "class_names" in read_assumptions(file):
            warnings.warn(f"{path}: {COCO_NAMES_WARNING}", stacklevel=3)

    def _call_with_thread_limit(self, function: Callable[[], Result]) -> Result:
        """Call `function` with at most `threads` threads, which also limits input packing."""
        return cast(Result, _C.call_with_thread_count(self.settings["threads"], function))

    def __getstate__(self) -> tuple[bytes, object]:
        """Return the model's bytes and the settings, so that unpickling needs no file."""
        model = self._model
        if isinstance(model, _C.ModelFile):
            return safetensors.torch.save(model.tensors, model.metadata), self.settings
        if isinstance(model, bytes):
            return model, self.settings
        if _get_size_and_mtime(model) != self._size_and_mtime:
            name = type(self).__name__
            raise ValueError(f"cannot pickle this {name}: {model} has changed since it was loaded")
        return model.read_bytes(), self.settings

    def __setstate__(self, state: tuple[bytes, dict[str, Any]]) -> None:
        model_bytes, self.settings = state
        self._open(model_bytes, make_native_options(self.settings))

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone


def _get_size_and_mtime(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None
