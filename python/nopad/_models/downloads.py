"""Turns a failed download of weights into a one-line error."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import torch

# Download errors are recognized by their traceback, because their types vary between releases.
_HUB_MODULES = ("huggingface_hub.file_download", "torch.hub")
_FILE_SYSTEM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


@contextmanager
def explain_download_errors(name: str, hint: str) -> Iterator[None]:
    """Raise ConnectionError if a download fails in the block, even if it was re-raised."""
    try:
        yield
    except Exception as error:
        failures = [cause for cause in _get_causes(error) if _was_raised_in(cause, *_HUB_MODULES)]
        if not failures or getattr(error, "errno", None) in _FILE_SYSTEM_ERRORS:
            raise
        if _was_raised_in(error, "torch.serialization"):
            raise ValueError(
                f"the cached weights of {name} are corrupt: delete their file in "
                f"{torch.hub.get_dir()}/checkpoints, so that it is downloaded again"
            ) from error
        if any(map(_is_client_error, failures)):
            raise ConnectionError(f"{name}: {_get_first_line(error)}") from error
        raise ConnectionError(
            f"{name} is not in the cache, and cannot be downloaded: check the network and "
            f"HF_HUB_OFFLINE, or {hint} ({_get_first_line(failures[-1])})"
        ) from error


def _get_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _was_raised_in(error: BaseException, *module_names: str) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in module_names for frame, _ in frames)


def _is_client_error(error: BaseException) -> bool:
    """Return whether the server rejected the request, for example for a misspelled name."""
    status_code: int = getattr(getattr(error, "response", None), "status_code", 0)
    return HTTPStatus.BAD_REQUEST <= status_code < HTTPStatus.INTERNAL_SERVER_ERROR


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
