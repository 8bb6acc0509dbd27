import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nopad import _C


@contextmanager
def open_atomic(path: Path, *, durable: bool = True) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that writes to a temporary file, which replaces `path` on success.

    An unwritable `path` fails on entry. A reader sees either the old file or the new one, even
    after a crash of the process or, if `durable`, of the machine.
    """
    file = _C.OutputFile(path)
    try:
        yield file.write
        if durable and (descriptor := file.temp_file_descriptor()) is not None:
            os.fsync(descriptor)
        file.commit()
    finally:
        file.discard()


def write_atomic(path: Path, contents: bytes, *, durable: bool = True) -> None:
    with open_atomic(path, durable=durable) as write:
        write(contents)
