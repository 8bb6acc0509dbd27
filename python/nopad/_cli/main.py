"""The `nopad` command."""

import argparse
import io
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from PIL import Image

from nopad._cli import detect
from nopad._utils.outputs import annotate_os_errors
from nopad._utils.signals import raise_on_signals
from nopad._utils.threads import limit_threads_to_quota

_COMMAND_MODULES = {
    "train": "nopad._cli.train",
    "evaluate": "nopad._cli.evaluate",
    "detect": "nopad._cli.detect",
    "convert": "nopad._cli.convert",
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    _silence_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an unencodable file name must not raise
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with raise_on_signals(), limit_threads_to_quota(), _disable_pillow_pixel_limit():
            return _run_command(arguments)
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except (ValueError, OSError, MemoryError, RuntimeError, ImportError) as error:
        if (message := _format_error(error)) is None:
            raise
        print(f"nopad: {message}", file=sys.stderr)
        return 1


def _run_command(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="nopad", description="Object detection without padding.")
    version_text = f"nopad {version('nopad')}"
    parser.add_argument("--version", action="version", version=version_text)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Import only the requested command: all but `detect` load torchvision, which is slow.
    has_command = len(arguments) > 0 and arguments[0] in _COMMAND_MODULES
    for name in arguments[:1] if has_command else _COMMAND_MODULES:
        module = import_module(_COMMAND_MODULES[name])
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--version", action="version", version=version_text)
        module.add_flags(command)
        command.set_defaults(run=module.run)
    try:
        flags, unparsed_args = parser.parse_known_args(arguments)
        # argparse parses only the first group of positional images if flags separate them.
        if flags.run is detect.run and not any(re.match("-.", word) for word in unparsed_args):
            flags.images += map(Path, unparsed_args)
        elif unparsed_args:
            parser.error(f"unrecognized arguments: {' '.join(unparsed_args)}")
        status: int = flags.run(flags)
    finally:
        _flush_stdout()
    return status


@contextmanager
def _disable_pillow_pixel_limit() -> Iterator[None]:
    """Disable Pillow's decompression bomb check. nopad enforces its own, higher pixel limit."""
    previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous


def _flush_stdout() -> None:
    try:
        with annotate_os_errors("standard output"):
            print(end="", flush=True)
    except OSError:
        # Python would flush again at exit, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _format_error(error: Exception) -> str | None:
    """Return the message for a user's error, or None for a bug, which needs its traceback."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error).rstrip()
    if _is_out_of_memory(error):
        return "there is not enough memory: use smaller images or batches"
    return None


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a bare RuntimeError, which only its message identifies.
    is_cpu_allocator_error = "allocate memory" in str(error)
    return is_cpu_allocator_error or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _silence_libraries() -> None:
    """Hide decoder warnings, which name no file, and TensorBoard's duplicate OSError."""
    warnings.filterwarnings("ignore", module=r"PIL\.")
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"  # without a source line
    for name in ("tifffile", "imagecodecs"):
        logging.getLogger(name).disabled = True
    threading.excepthook = lambda args: (
        isinstance(args.exc_value, OSError) or threading.__excepthook__(args)
    )
