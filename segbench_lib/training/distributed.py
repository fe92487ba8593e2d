"""The processes that train one network together: one alone, or one a card under torchrun."""

import os
import platform
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from segbench_lib.devices.base import Device
from segbench_lib.interference import own_pids

T = TypeVar("T")
FILLER = -1  # a crop number that stands for a sample with no labels


def world_size() -> int:
    """Return the number of processes that torchrun started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1))


class ProcessGroup:
    """This process's rank, and its ways of talking to the others. Every rank must make the same calls."""

    def __init__(self, device: Device | None = None):
        """Join the other ranks. With no device, it is a group of one, whatever the environment says."""
        self.size = world_size() if device else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        if device and self.size > 1:
            patience = timedelta(hours=1)  # the others wait while the first compiles or times candidates
            if not dist.is_initialized():
                dist.init_process_group(device.distributed_backend, timeout=patience)
            # Python objects go over gloo: no card is needed for them, and its integers are 64 bits wide.
            self._hosts = dist.new_group(backend="gloo", timeout=patience)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, batch: list[int]) -> list[int]:
        """Return this card's part of a global batch. Filler evens the parts out, so each sample counts once."""
        filled = batch + [FILLER] * (-len(batch) % self.size)
        return filled[self.rank :: self.size]

    def pids_on_this_host(self) -> set[int]:
        """Return the process ids of every rank on this host, whose work is no interference."""
        ranks = self.gather((platform.node(), own_pids()))
        return {process for host, processes in ranks if host == platform.node() for process in processes}

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def from_rank_zero(self, value: T) -> T:
        """Give every rank the first one's value."""
        return self.gather(value)[0]

    def mean_(self, tensor: Tensor) -> Tensor:
        """Average a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size
        return tensor

    def wrap(self, module: nn.Module, has_idle_weights: bool = False, bucket_views: bool = False) -> nn.Module:
        """Make a module share its gradients with the other ranks."""
        if self.size == 1:
            return module
        return DistributedDataParallel(
            module,
            broadcast_buffers=False,
            find_unused_parameters=has_idle_weights,
            gradient_as_bucket_view=bucket_views,
        )

    def holding_gradients(self, wrapped: nn.Module) -> AbstractContextManager[None]:
        """Keep this block's gradients on their card. They go along with those of the next pass."""
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else nullcontext()

    def align_buffers(self, module: nn.Module) -> None:
        """Give every card the first one's batch-norm statistics, so that all score the same network."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)
