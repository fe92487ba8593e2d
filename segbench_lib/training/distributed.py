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
from segbench_lib.interference import own_processes

T = TypeVar("T")
FILLER = -1  # a crop number that stands for a sample with no labels


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


class ProcessGroup:
    def __init__(self, device: Device | None = None):
        """With no device, a group of one, whatever the environment says."""
        self.size = world_size() if device else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        if device and self.size > 1:
            patience = timedelta(hours=1)  # the others wait while the first compiles or times candidates
            if not dist.is_initialized():
                dist.init_process_group(device.collectives, timeout=patience)
            # Python objects go over gloo: no card is needed for them, and its integers are 64 bits wide.
            self._hosts = dist.new_group(backend="gloo", timeout=patience)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, batch: list[int]) -> list[int]:
        """This card's part of a global batch. Filler evens the parts out, so each sample counts once."""
        return (batch + [FILLER] * (-len(batch) % self.size))[self.rank :: self.size]

    def processes_here(self) -> set[int]:
        """Those of every rank on this host, whose work is no disturbance. All ranks must ask."""
        ranks = self.gather((platform.node(), own_processes()))
        return {process for host, processes in ranks if host == platform.node() for process in processes}

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def mean_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size
        return tensor

    def wrap(self, module: nn.Module, has_idle_weights: bool = False, bucket_views: bool = False) -> nn.Module:
        if self.size == 1:
            return module
        return DistributedDataParallel(
            module,
            broadcast_buffers=False,
            find_unused_parameters=has_idle_weights,
            gradient_as_bucket_view=bucket_views,
        )

    def holding_gradients(self, wrapped: nn.Module) -> AbstractContextManager[None]:
        """Gradients stay on their card, and go along with those of the next pass."""
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else nullcontext()

    def align_buffers(self, module: nn.Module) -> None:
        """Give every card the first one's batch-norm statistics, so that all score the same network."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)
