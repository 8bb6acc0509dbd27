"""Helpers for the output files and the standard output of the commands."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path

from nopad import _C
from nopad._serialization.atomic_write import open_atomic


def reserve_stdout(output: Path | None) -> AbstractContextManager[object]:
    """Redirect printed text to stderr if `output` is the standard output."""
    return redirect_stdout(sys.stderr if output and _C.is_standard_output(output) else sys.stdout)


@contextmanager
def open_checked_output(
    path: Path, file_type: _C.FileType, inputs: Sequence[Path]
) -> Iterator[Callable[[bytes], None]]:
    """Yield an atomic write function. Raise if `path` is in `inputs`, or has another file type."""
    _C.OverwriteGuard(inputs).check(path, file_type)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as write:
        yield write


def print_line(text: str) -> None:
    with annotate_os_errors("standard output"):
        print(text, flush=True)


@contextmanager
def annotate_os_errors(output: Path | str) -> Iterator[None]:
    """Set the file name of an OSError to `output`, since a failed write has none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(output)
        raise


def is_absent_or_starts_with(file: Path, prefix: str) -> bool:
    """Return whether `file` is missing, starts with `prefix`, or is a truncated `prefix`."""
    if not file.is_file():
        return not file.exists()
    with file.open("rb") as stream:
        return prefix.encode().startswith(stream.read(len(prefix.encode())))
