"""What NVIDIA's, AMD's and Intel's GPUs share: torch gives each a module with the same calls."""

import os
from abc import abstractmethod
from typing import Any

import torch

from segbench_lib.devices.base import Device, Found, MemoryUse, is_on_bus, local_rank
from segbench_lib.records import STOCK, Precision, Recipe

_NO_POOL = (0, 0)


class Gpu(Device):
    torch_type: str
    vendor: str
    toolkit: str  # what torch must be built with
    tool: str  # the vendor's command that lists cards
    pci_vendor: int
    hiding: tuple[str, ...]  # variables that narrow the visible cards
    full_signs: tuple[str, ...]  # how the vendor's libraries say that memory has run out

    def __init__(self, name: str):
        super().__init__(name)
        self.module = torch.get_device_module(self.torch_type)
        self.torch_device = torch.device(self.torch_type, _index(name) + (local_rank() or 0))
        self.module.set_device(self.torch_device)
        torch.zeros(1, device=self.torch_device)  # a busy card, or one that this build lacks kernels for, fails here
        self.properties = self.module.get_device_properties(self.torch_device)
        self.hardware = self.properties.name
        self.capacity_bytes = self.properties.total_memory
        self.precisions = self.native_precisions()
        self._pooled_bytes = 0
        self._has_graphs = False

    @staticmethod
    @abstractmethod
    def toolkit_version() -> str | None:
        """None where this torch was built without the toolkit."""

    @staticmethod
    @abstractmethod
    def tool_sees_a_card() -> bool: ...

    @abstractmethod
    def native_precisions(self) -> tuple[Precision, ...]: ...

    @abstractmethod
    def own_candidates(self, rewritten: Recipe) -> list[Recipe]:
        """The vendor's further advice: two candidates, or one where nothing is compiled."""

    @classmethod
    def find(cls, name: str) -> Found:
        module, built = torch.get_device_module(cls.torch_type), cls.toolkit_version()
        if built and module.is_available():
            cards = module.device_count()
            if _index(name) >= cards:
                return Found(f"this host shows {cards} {cls.toolkit} card(s), numbered from 0.")
            return Found(cards=cards - _index(name), hardware=module.get_device_name(_index(name)))
        lacks = None if built else f"a {cls.toolkit} build of torch"
        if not cls.tool_sees_a_card():
            if not is_on_bus(cls.pci_vendor):
                return Found(f"{cls.tool} finds no {cls.vendor} card.", lacks=lacks)
            problem = f"this host has an {cls.vendor} GPU, but {cls.tool} is missing or cannot see it."
            return Found(problem, lacks=lacks, is_present=True)
        narrowing = {key: os.environ[key] for key in cls.hiding if key in os.environ}
        for key, value in narrowing.items():
            if value in ("", "-1"):
                return Found(f"{key} hides every card.", lacks=lacks, is_present=True)
        install = "Run `make install` on this host, or see TORCH_BUILD in docs/installing.md."
        if not built:
            cause = f"was built without {cls.toolkit}. {install}"
        elif narrowing:
            named = " and ".join(f"{key}={value}" for key, value in narrowing.items())
            cause = f"finds none under {named}. Correct or unset that. If it is right, check the driver."
        else:
            cause = f"needs a driver for {cls.toolkit} {built}. Update the driver, or take another build. {install}"
        return Found(f"{cls.tool} sees a card, but torch {torch.__version__} {cause}", True, lacks)

    def synchronize(self) -> None:
        self.module.synchronize(self.torch_device)

    def memory(self) -> MemoryUse:
        stats = self.allocator_stats()
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        pooled = self._pooled_bytes
        return MemoryUse(allocated["current"] + pooled, allocated["peak"] + pooled, reserved["peak"])

    def allocator_stats(self) -> dict[str, Any]:
        return self.module.memory_stats_as_nested_dict(self.torch_device)

    def reset_peak_memory(self) -> None:
        self._count_pools()
        self.module.reset_peak_memory_stats(self.torch_device)

    def release_memory(self) -> None:
        self.module.empty_cache()
        self._count_pools()

    def _count_pools(self) -> None:
        """A replayed graph works in a pool of its own, which the allocator counts as free."""
        segments = self.module.memory_snapshot() if self._has_graphs else []
        self._pooled_bytes = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in segments
            if tuple(segment["segment_pool_id"]) != _NO_POOL and segment["device"] == self.torch_device.index
        )

    def reference(self) -> Recipe:
        return Recipe(precision="tf32" if "tf32" in self.precisions else "fp32", pin_memory=True)

    def stock(self, compiled: bool) -> Recipe:
        return Recipe(
            label=STOCK,
            precision="bf16" if "bf16" in self.precisions else "fp16",
            channels_last=True,
            deterministic=False,
            fused_optimizer=True,
            compiler="inductor" if compiled else None,
            static_shapes=True,
            feed="resident",
            pin_memory=True,
        )

    def candidates(self, compiled: bool | None) -> list[Recipe]:
        stock = self.stock(compiled is not False)
        rewritten = stock.but(label="rewritten", skip_bias=True, pad_channels=True, fold_norm=True)
        return [stock, rewritten, *self.own_candidates(rewritten)]

    def apply(self, recipe: Recipe) -> dict[str, bool | str]:
        self._has_graphs |= recipe.graphs
        return super().apply(recipe)

    def versions(self) -> dict[str, str]:
        return {self.toolkit.lower(): str(self.toolkit_version())}

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or any(sign in str(error) for sign in self.full_signs)

    def profiler_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [*super().profiler_activities(), getattr(torch.profiler.ProfilerActivity, self.torch_type.upper())]


def _index(name: str) -> int:
    return int(name.partition(":")[2] or 0)
