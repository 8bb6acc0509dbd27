"""The entry point of the ONNX importer, which needs the optional `onnx` package."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, TypeGuard

from nopad import _C


def is_onnx(model: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx"


def import_onnx(
    path: str | os.PathLike[str],
    target: Literal["detector", "network", "either"],
    class_names: Sequence[str] | None = None,
) -> _C.ModelFile:
    if find_spec("onnx") is None:
        raise ImportError(f"{path} needs onnx: pip install 'nopad[onnx]'")
    from nopad._onnx.importer import import_file

    return import_file(Path(path), target, class_names)
