"""The `segbench` command. Imports wait until a command needs them, so that --help answers at once."""

import argparse
import contextlib
import io
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segbench_lib import InputError, RunError, __version__
from segbench_lib.errors import is_disk_full

if TYPE_CHECKING:
    from segbench_lib.params import Params

__all__ = ["main"]

_COMMANDS = {
    "screen": "rank the devices' speed in minutes, with no download",
    "report": "train on every device, and write report/report.html and report.pdf",
    "sweep": "time batch sizes, precisions, input pipelines and models",
    "tune": "search for the settings that reach the target accuracy soonest",
    "all": "report, sweep and tune, into one report",
    "render": "write the report again, from records alone",
    "import": "add records from another machine, or the study's",
    "inspect": "say what a dataset holds and how it will be read",
    "doctor": "list the devices, say why others were not found, and test each",
    "dashboard": "open optuna-dashboard on the tuning study",
    "status": "show the Slurm jobs of a profile",
    "cancel": "cancel the Slurm jobs of a profile",
    "init": "copy the notebooks and parameter files to a folder, for editing",
}
_RUNNING = ("report", "sweep", "tune", "all")


def main(argv: list[str] | None = None) -> int:
    """Run a command. Returns 0 on success, 1 when a stage failed and 2 for refused input."""
    arguments = _parser().parse_args(argv)
    with contextlib.suppress(ValueError):  # not the main thread
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinding ends the kernel
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal without UTF-8 must not cost a finished run its summary
    try:
        return _dispatch(arguments)
    except (InputError, RunError) as error:
        print(f"segbench: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        remedy = "Free some space; the same command then goes on from what was saved." if is_disk_full(error) else ""
        print(f"segbench: {error}. {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nsegbench: interrupted. The same command goes on from what was saved.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="segbench", description="Compare CUDA, Gaudi and CPU on semantic segmentation."
    )
    parser.add_argument("--version", action="version", version=f"segbench {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in _COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name == "init":
            command.add_argument("folder", type=Path, metavar="DIR")
            continue
        command.set_defaults(data=None, devices=None, minutes=None)
        if name == "import":
            command.add_argument("files", nargs="+", type=Path, metavar="FILE|FOLDER|report.html")
            command.add_argument("--machine", metavar="NAME", help="the machine that made these records")
        if name == "inspect":
            command.add_argument("data", metavar="PATH", help="a folder, a zip or kaggle:owner/slug")
            command.add_argument("--json", action="store_true", help="print JSON alone")
        if name == "doctor":
            command.add_argument("--full", action="store_true", help="try every path of each device, in eight minutes")
            command.add_argument("--json", action="store_true", help="print JSON alone")
        if name == "dashboard":
            command.add_argument("--port", type=int, default=8080)
        if name == "screen":
            command.add_argument("--minutes", metavar="N", help="the time to keep to (default: 10)")
            command.add_argument("--redo", action="store_true", help="start afresh; earlier records are kept")
        default = "full on a card, else quick" if name == "screen" else "quick"
        command.add_argument(
            "--profile", metavar="NAME|FILE", help=f"smoke, quick, study, full, or a file (default: {default})"
        )
        if name in _RUNNING:
            command.add_argument("--data", metavar="PATH", help="a folder, a zip or kaggle:owner/slug")
            command.add_argument("--redo", action="store_true", help="do finished work again; its records are kept")
            command.add_argument("--dry-run", action="store_true", help="only list the work, with its time and cost")
            command.add_argument("--json", action="store_true", help="with --dry-run: print JSON alone")
        if name in (*_RUNNING, "screen", "doctor"):
            command.add_argument(
                "--devices",
                metavar="A,B",
                help="cpu, cuda, cuda:1, rocm, xpu, hpu-eager, hpu-lazy (default: all found)",
            )
        command.add_argument(
            "--set", action="extend", nargs=1, default=[], metavar="KEY=VALUE", help="change a setting"
        )
        command.add_argument("--workdir", metavar="DIR", help="where data/, executed/ and report/ lie (default: here)")
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    command = arguments.command
    from segbench_lib.doctor.command import doctor
    from segbench_lib.pipeline import commands, discovery, render, start
    from segbench_lib.remote import slurm

    if command == "init":
        return start.init(arguments.folder)
    from segbench_lib.params import load, load_saved

    given = (_overrides(arguments), arguments.workdir)
    if command == "screen":
        arguments.profile, params, devices = discovery.choose_screening(arguments.profile, *given)
        return commands.screen(params, devices, _is_settled, started, _options(arguments), arguments.redo)
    if command in (*_RUNNING, "inspect", "doctor"):
        arguments.profile = "quick" if arguments.profile is None else arguments.profile
        params = load(arguments.profile, *given)
    else:
        params = load_saved(arguments.profile, *given)
    if command in _RUNNING:
        return _run(params, arguments)
    if command == "inspect":
        return start.inspect(params, arguments.json)
    if command == "doctor":
        return doctor(params, arguments.full, arguments.json)
    if command == "dashboard":
        from segbench_lib.tuning.dashboard import dashboard

        return dashboard(params, arguments.port)
    if command in ("status", "cancel"):
        return (slurm.status if command == "status" else slurm.cancel)(params)
    if command == "import":
        from segbench_lib.records import import_files

        import_files(arguments.files, params, arguments.machine)
        params = load_saved(arguments.profile, *given)  # an imported report may have brought its own
    render.render(params)
    return 0


def _overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    from segbench_lib.params import parse_pairs

    overrides = parse_pairs(arguments.set)
    overrides |= {key: value for key in ("data", "devices") if (value := getattr(arguments, key))}
    if arguments.minutes is not None:
        overrides["screen.minutes"] = arguments.minutes
    return overrides


def _run(params: "Params", arguments: argparse.Namespace) -> int:
    from segbench_lib.pipeline import commands

    stages = ["report", "sweep", "tune"] if arguments.command == "all" else [arguments.command]
    if arguments.dry_run:
        return commands.dry_run(params, stages, arguments.redo, _options(arguments), arguments.json)
    if arguments.json:
        raise InputError("--json goes with --dry-run. A real run writes its figures to report/<profile>/.")
    return commands.run(params, stages, arguments.redo, _options(arguments))


def _options(arguments: argparse.Namespace) -> str:
    """What gives another command the same settings."""
    named = {"--profile": arguments.profile, "--devices": arguments.devices, "--workdir": arguments.workdir}
    given = [part for pair in named.items() if pair[1] for part in pair]
    return shlex.join(given + [f"--set={pair}" for pair in arguments.set])


def _is_settled(params: "Params", since: str) -> bool:
    """The pipeline knows nothing of verdicts, so it is handed this."""
    from segbench_lib.analysis import is_settled, load

    evidence = load(params.name, params.workdir, hardware_table=params.hardware_table, speed_margin=params.speed_margin)
    return is_settled(evidence, since)
