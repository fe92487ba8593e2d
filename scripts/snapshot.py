"""Write down what segbench answers, so that a refactoring can be shown to change nothing.

    python scripts/snapshot.py BEFORE      with the old checkout on PYTHONPATH
    python scripts/snapshot.py AFTER
    diff -r BEFORE AFTER

SEGBENCH_SHARED names the folder with the real datasets and the generators of cases. `--only` takes some of the parts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bs4 import BeautifulSoup

SAMPLES = Path(__file__).resolve().parent.parent / "tests" / "formats"


def segbench(work: Path, *arguments: str | Path) -> str:
    """Run a command in `work`, and return all that it printed."""
    command = [sys.executable, "-m", "segbench_lib", *map(str, arguments)]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    printed = done.stdout if done.returncode == 0 else f"exit {done.returncode}\n{done.stderr}"
    return printed.replace(str(work), "WORK")


def keep_report(work: Path, name: str, out: Path) -> None:
    """Copy a report's verdicts and tables, and the words of its page."""
    shutil.copytree(work / "report" / name, out, ignore=shutil.ignore_patterns("figures"))
    page = BeautifulSoup((work / "report" / f"{name}.html").read_text(), "html.parser")
    (out / "page.txt").write_text(page.get_text("\n", strip=True))


def stories(shared: Path, work: Path, out: Path) -> None:
    """Render each simulated comparison whose right answer is known."""
    subprocess.run([sys.executable, shared / "cases" / "verdicts.py", work], check=True)
    for name in json.loads((work / "expected.json").read_text()):
        segbench(work, "render", f"--set=name={name}", "--set=hardware_table=hardware.yaml")
        keep_report(work, name, out / name)


def samples(shared: Path, work: Path, out: Path) -> None:
    """Render the runs, sweep, search and screening that the last release stored, and the study's files."""
    shutil.unpack_archive(SAMPLES / "f199d14" / "project.tar.xz", work)
    shutil.rmtree(work / "notebooks")
    for name in ("finished", "screened"):
        segbench(work, "render", f"--profile={name}")
        keep_report(work, name, out / name)
    segbench(work, "import", *sorted(shared.glob("study-results/*.json")), "--set=name=study")
    keep_report(work, "study", out / "study")


def datasets(shared: Path, work: Path, out: Path) -> None:
    """Inspect the real datasets and the generated cases."""
    subprocess.run([sys.executable, shared / "cases" / "datasets.py", work / "cases"], check=True)
    folders = {path.name: path for path in shared.glob("data/*") if path.is_dir()}
    folders |= {path.parent.name: path for path in work.glob("cases/*/data")}
    for name, folder in folders.items():
        printed = segbench(work, "inspect", folder, "--json")
        (out / f"{name}.json").write_text(printed.replace(', "', ',\n"'))


def smoke(shared: Path, work: Path, out: Path) -> None:
    """List the work of the smoke profile, train it, and keep its scores."""
    options = ["--profile=smoke", "--devices=cpu"]
    (out / "dry-run.json").write_text(segbench(work, "all", *options, "--dry-run", "--json"))
    segbench(work, "report", *options)
    for path in work.glob("executed/smoke/results_*.json"):
        record = json.loads(path.read_text())
        scores = {key: record[key] for key in ("test", "parity", "model", "recipe", "params")}
        scores["key"] = record["run"]["key"]
        scores["history"] = [[epoch["train"], epoch["val"]] for epoch in record["history"]]
        scores["timed"] = sorted(record["timing"]["parts_s"])
        (out / path.name).write_text(json.dumps(scores, indent=1))


def main() -> None:
    parts = {part.__name__: part for part in (smoke, datasets, samples, stories)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    shared = Path(os.environ["SEGBENCH_SHARED"]).resolve()
    for name in arguments.only:
        out = arguments.out.resolve() / name
        out.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as work:
            parts[name](shared, Path(work).resolve(), out)


if __name__ == "__main__":
    main()
