from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nopad import _C


@contextmanager
def limit_threads_to_quota() -> Iterator[None]:
    """Lower the thread count within the block, since torch ignores a container's CPU quota."""
    previous_count, available_count = torch.get_num_threads(), _C.default_thread_count()
    if available_count == previous_count:
        yield
        return
    torch.set_num_threads(available_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
