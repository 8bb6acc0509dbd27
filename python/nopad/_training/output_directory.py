"""Checks and locks a run's output directory."""

import fcntl
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nopad import _C
from nopad._training.checkpoint import Checkpoint, read_checkpoint
from nopad._utils.distributed import DistributedContext

CHECKPOINT_FILE, LAST_FILE, BEST_FILE = "checkpoint.pt", "model.safetensors", "best.safetensors"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs. Remove it afterwards if it is new and still empty."""
    is_new, path = not directory.exists(), directory / ".lock"
    directory.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that has just ended may have unlinked the file since it was opened.
            is_acquired = path.samefile(f"/proc/self/fd/{lock.fileno()}")
        except (BlockingIOError, FileNotFoundError):
            is_acquired = False
        except OSError as error:  # some network file systems have no locks
            print(f"{directory} cannot be locked: {error.strerror}", file=sys.stderr)
            is_acquired = True
        if not is_acquired:
            raise ValueError(f"{directory} is in use by another run: wait, or change --output")
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                if is_new:
                    directory.rmdir()


def find_checkpoint(directory: Path, resume: bool, world: DistributedContext) -> Checkpoint | None:
    """Read the checkpoint if there is one. Raise ValueError if a model would be overwritten."""
    file = directory / CHECKPOINT_FILE
    has_checkpoint = world.gather(file.exists())
    has_models = any(
        world.gather(any((directory / name).exists() for name in (LAST_FILE, BEST_FILE)))
    )
    if has_models and not any(has_checkpoint):
        raise ValueError(
            f"{directory} contains a model, but no {CHECKPOINT_FILE} to --resume from: give "
            "another --output, and that model as --weights instead of any --arch and --backbone"
        )
    if any(has_checkpoint) and not resume:
        raise ValueError(f"{directory} contains a run: pass --resume, or another --output")
    if any(has_checkpoint) and not all(has_checkpoint):
        raise ValueError(f"{file}: every machine needs this file to resume")
    if resume and not any(has_checkpoint):
        world.log(f"There is no {file} yet, so the run starts from its beginning.")
    return read_checkpoint(file) if all(has_checkpoint) else None


def prepare_output_directory(directory: Path, inputs: Sequence[Path]) -> None:
    guard = _C.OverwriteGuard(inputs)  # raises if an output would replace an unrelated file
    for name in (CHECKPOINT_FILE, LAST_FILE, BEST_FILE):
        file_type = _C.FileType.CHECKPOINT if name == CHECKPOINT_FILE else _C.FileType.MODEL
        guard.check(directory / name, file_type)
        for temp_file in directory.glob(f"{name}.[0-9]*.partial"):  # left by a killed run
            temp_file.unlink()
