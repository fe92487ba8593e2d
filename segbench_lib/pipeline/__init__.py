"""Which notebooks run, where and in what order, and rendering. Private: its interface is the command line."""

from typing import TYPE_CHECKING

from segbench_lib._lazy import on_first_use

if TYPE_CHECKING:
    from segbench_lib.pipeline._commands import dry_run, run, screen
    from segbench_lib.pipeline._devices import choose_screening
    from segbench_lib.pipeline._doctor import doctor
    from segbench_lib.pipeline._render import render
    from segbench_lib.pipeline._slurm import cancel, status
    from segbench_lib.pipeline._start import init, inspect
else:  # a command pays only for the libraries that it uses
    __getattr__ = on_first_use(
        __name__,
        _commands="dry_run run screen",
        _devices="choose_screening",
        _start="init inspect",
        _doctor="doctor",
        _slurm="cancel status",
        _render="render",
    )
