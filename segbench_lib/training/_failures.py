"""Turning the ways a run is known to fail into a cause and a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

from segbench_lib._errors import RunError, is_disk_full
from segbench_lib.devices._device import Device


@contextmanager
def explained(device: Device, batch_size: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if device.is_out_of_memory(error):
            raise RunError(
                f"{device.name} ran out of memory at batch size {batch_size}. Lower batch_size or the crop size, "
                "or check that no other process is using the device."
            ) from error
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError"):
            raise RunError(
                f"torch.compile failed on {device.name}; it needs a C and a C++ compiler and Python's headers. "
                "Install them, or run with --set compile=off."
            ) from error
        raise
    except OSError as error:
        if is_disk_full(error):
            raise RunError(
                "The disk is full, or a quota is reached. Free some space; the same command then goes on from "
                "the last saved epoch."
            ) from error
        raise
