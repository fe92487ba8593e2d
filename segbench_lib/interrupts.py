"""Holding an interrupt back over the few stretches that cannot be undone or done again."""

import _thread
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RETRY_S = 0.1
_MOST_RETRIES = 300  # an import that never ends must still be stoppable
_retries = 0


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An interrupt takes effect when the block ends. Half an import of torch, for one, ruins a kernel."""
    if threading.current_thread() is not threading.main_thread():  # no other thread is ever interrupted
        yield
        return
    held: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if held:
            signal.raise_signal(signal.SIGINT)


def spare_imports() -> None:
    """In a notebook, let an interrupt wait for an import to end. Half of matplotlib or numpy cannot be loaded again."""
    if (found := kernel()) and _install not in found.shell.events.callbacks["pre_run_cell"]:
        found.shell.events.register("pre_run_cell", _install)  # the kernel resets the handler for every cell
        _install(None)


def kernel() -> Any:
    """The Jupyter kernel that this process is, if any."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


def _install(_: object) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt_unless_importing)


def _interrupt_unless_importing(_: int, frame: FrameType | None) -> None:
    global _retries
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    if _retries < _MOST_RETRIES and any(file.startswith("<frozen importlib") for file in files):
        _retries += 1
        threading.Timer(_RETRY_S, _thread.interrupt_main).start()
    else:
        _retries = 0
        raise KeyboardInterrupt
