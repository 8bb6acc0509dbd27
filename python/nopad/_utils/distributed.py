"""Distributed training and evaluation under `torchrun`. Without it, there is one rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from nopad._utils.outputs import print_line

# torchrun stops the job if a process dies, so a long timeout is safe.
_TIMEOUT = timedelta(days=1)

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1  # the number of ranks

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Return the `value` of every rank, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, value: int) -> int:
        tensor = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def log(self, text: str) -> None:
        if self.is_main_process:
            print_line(text)


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if size == 1 or dist.is_initialized():  # the caller may have its own process group
        yield DistributedContext(device, dist.get_rank() if size > 1 else 0, size)
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    yield DistributedContext(device, dist.get_rank(), size)
    # There is no `finally`: after an error, NCCL would deadlock on ranks blocked in a collective.
    dist.destroy_process_group()
