"""Reads a file from `torch.save` without executing code from it."""

import argparse
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nopad import _C

# Training scripts save metrics, paths and arguments with the weights. These load as stubs.
_STUBBED_MODULES = ("numpy.", "pathlib.", "argparse.", "datetime.")
_YOLO_MODULES = ("ultralytics.nn.", "models.yolo.")


class _Stub:
    """Replaces a pickled object that nopad does not read."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_torch_file(file: Path) -> Any:
    unsafe_globals: list[str] = []
    try:
        if zipfile.is_zipfile(file):
            _verify_checksums(file)
            unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stubs: list[Callable[..., object] | tuple[Callable[..., object], str]]
        stubs = [(_Stub, name) for name in unsafe_globals if name.startswith(_STUBBED_MODULES)]
        with torch.serialization.safe_globals(stubs or [argparse.Namespace]):
            return torch.load(file, "cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except pickle.UnpicklingError as error:
        if any(name.startswith(_YOLO_MODULES) for name in unsafe_globals):
            _C.ModelFile.read(file)  # Raises the error that explains how to export to ONNX.
        names = ", ".join(
            sorted(name for name in unsafe_globals if not name.startswith(_STUBBED_MODULES))
        )
        reason = f"loading {names}" if names else "not a checkpoint, or loading it"
        hint = "save the model's state_dict() instead"
        raise ValueError(f"{file}: {reason} would run code; {hint}") from error
    except Exception as error:
        raise ValueError(f"{file}: truncated, corrupt or not a checkpoint") from error


def _verify_checksums(file: Path) -> None:
    """Verify the CRCs, which torch.load does not. They are all 0 if torch.save omitted them."""
    with zipfile.ZipFile(file) as archive:
        if any(member.CRC for member in archive.infolist()) and (corrupt_name := archive.testzip()):
            raise zipfile.BadZipFile(corrupt_name)
