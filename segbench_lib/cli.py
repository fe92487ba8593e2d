"""The `segbench` command. Imports wait until a command needs them, so that --help answers at once."""

import argparse
import contextlib
import io
import json
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from segbench_lib import InputError, RunError, __version__, pipeline
from segbench_lib._errors import is_disk_full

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
    command = arguments.command
    if command == "init":
        return _init(arguments.folder)
    if command == "screen":
        return _screen(arguments)
    params = _settings(arguments)
    if command in _RUNNING:
        return _run(params, arguments)
    if command == "inspect":
        return _inspect(params, arguments.json)
    if command == "doctor":
        return pipeline.doctor(params, arguments.full, arguments.json)
    if command == "dashboard":
        return pipeline.dashboard(params, arguments.port)
    if command in ("status", "cancel"):
        return (pipeline.status if command == "status" else pipeline.cancel)(params)
    if command == "import":
        pipeline.import_files(arguments.files, params, arguments.machine)
        params = _settings(arguments)  # an imported report may have brought its own
    pipeline.render(params)
    return 0


def _settings(arguments: argparse.Namespace) -> "Params":
    from segbench_lib._files import project_folder
    from segbench_lib.params import load, parse_pairs

    overrides = parse_pairs(arguments.set)
    overrides |= {key: value for key in ("data", "devices") if (value := getattr(arguments, key))}
    if arguments.minutes is not None:
        overrides["screen.minutes"] = arguments.minutes
    profile = "quick" if arguments.profile is None else arguments.profile
    if arguments.command in ("render", "import", "status", "cancel", "dashboard"):
        executed = project_folder() / Path(arguments.workdir or ".").expanduser() / "executed"
        if arguments.profile is None and any(executed.glob("full/screen_*.json")) and not (executed / profile).exists():
            profile = "full"  # where a plain `segbench screen` on a card has put its records
        # These follow the settings that the results were made with, whose own file may be gone.
        folder = executed / profile
        if "/" not in profile and folder.is_dir():
            overrides.setdefault("name", profile)
        else:
            folder = load(profile, overrides, arguments.workdir).results_folder
        stages = ("report", "screen", "tune", "sweep")
        saved = [path for stage in stages if (path := folder / f"params_{stage}.yaml").exists()]
        if saved or "name" in overrides:
            return load(saved[0] if saved else "quick", overrides, folder.parent.parent)
    return load(profile, overrides, arguments.workdir)


def _run(params: "Params", arguments: argparse.Namespace) -> int:
    stages = ["report", "sweep", "tune"] if arguments.command == "all" else [arguments.command]
    arguments.profile = arguments.profile or "quick"  # a screening has another default
    if arguments.dry_run:
        return pipeline.dry_run(params, stages, arguments.redo, _options(arguments), arguments.json)
    if arguments.json:
        raise InputError("--json goes with --dry-run. A real run writes its figures to report/<profile>/.")
    return pipeline.run(params, stages, arguments.redo, _options(arguments))


def _options(arguments: argparse.Namespace) -> str:
    """What gives another command the same settings."""
    named = {"--profile": arguments.profile, "--devices": arguments.devices, "--workdir": arguments.workdir}
    given = [part for pair in named.items() if pair[1] for part in pair]
    return shlex.join(given + [f"--set={pair}" for pair in arguments.set])


def _screen(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    params = _settings(arguments)
    if params.cluster:
        raise InputError(
            "A screening runs where it is started. Start it on a node with a card, with --set cluster=none."
        )
    devices = pipeline.choose(params)
    if arguments.profile is None and set(devices) != {"cpu"}:
        arguments.profile = "full"
        params = _settings(arguments)
        if params.skip_cpu and not params.devices:
            devices.pop("cpu", None)
    return pipeline.screen(params, devices, _is_settled, started, _options(arguments), arguments.redo)


def _is_settled(params: "Params", since: str) -> bool:
    """The pipeline knows nothing of verdicts, so it is handed this."""
    from segbench_lib.analysis import is_settled, load

    evidence = load(params.name, params.workdir, hardware_table=params.hardware_table, speed_margin=params.speed_margin)
    return is_settled(evidence, since)


def _inspect(params: "Params", as_json: bool) -> int:
    from segbench_lib.data import inspect

    with contextlib.redirect_stdout(sys.stderr):  # Kaggle's client prints
        found = inspect(params)
    if as_json:
        print(json.dumps(found, indent=1))
        return 0
    total = found["ignored_pixels"] + sum(info["pixels"] for info in found["classes"])
    rows = [*found["classes"], {"name": "(ignored)", "value": "", "pixels": found["ignored_pixels"]}]
    width = max(len(row["name"]) for row in rows)
    print(*found["notes"], f"\n{'Class':<{width}}  {'Value':>11}  {'Pixels':>14}    Share", sep="\n")
    for row in rows:
        print(f"{row['name']:<{width}}  {row['value']:>11}  {row['pixels']:>14,}  {row['pixels'] / total:7.2%}")
    return 0


def _init(folder: Path) -> int:
    from segbench_lib._files import shipped_folder

    for kind, pattern in (("notebooks", "*.ipynb"), ("params", "*.yaml")):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for source in sorted(shipped_folder(kind).glob(pattern)):
            if (target := folder / kind / source.name).exists():
                print(f"Kept your {target}")
            else:
                shutil.copyfile(source, target)
    print(f"Notebooks and parameter files are in {folder}. Commands that you run there use them.")
    return 0
