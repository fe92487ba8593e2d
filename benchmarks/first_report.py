"""Where the time of a first `make report` goes, and what share of it is training and validation.

Run it on a quiet machine. Each round starts in an empty folder, so it also prepares the data and autotunes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

TRAINING = ("steps", "data_wait", "validation")


def one_report(options: list[str]) -> dict[str, float]:
    """Run the command once, and return the seconds of each part."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "segbench_lib", "report", "--workdir", workdir, *options]
        start = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        wall_s = time.monotonic() - start
        folder = next(Path(workdir).glob("executed/*/results_*.json")).parent
        if any(folder.glob("retimed_*.json")):
            print("Other work disturbed this round, and timing runs again is part of its time.")
        parts_s: dict[str, float] = defaultdict(float)
        for record in folder.glob("results_*.json"):
            for name, seconds in json.loads(record.read_text())["timing"]["parts_s"].items():
                parts_s["training and validation" if name in TRAINING else name] += seconds
        cells_s = {path.name: _cells_s(path) for path in folder.glob("*.ipynb")}
    in_runs_s = sum(seconds for name, seconds in cells_s.items() if name.startswith("02_"))
    parts_s["imports and displays in the runs' kernels"] = in_runs_s - sum(parts_s.values())
    parts_s["preparing the data"] = cells_s["01_prepare_data.ipynb"]
    parts_s["the report's notebook"] = cells_s["05_report.ipynb"]
    parts_s["finding devices, starting kernels ahead, HTML and PDF"] = wall_s - sum(parts_s.values())
    return parts_s


def _cells_s(notebook: Path) -> float:
    cells = json.loads(notebook.read_text())["cells"]
    return sum(cell["metadata"]["papermill"]["duration"] or 0 for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --data, go to the command.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    rounds = [one_report(options) for _ in range(arguments.rounds)]
    for name in sorted(rounds[0], key=rounds[0].__getitem__, reverse=True):
        print(f"{name:<56}", *(f"{parts_s[name]:6.1f}" for parts_s in rounds))
    print(f"{'in all (s)':<56}", *(f"{sum(parts_s.values()):6.1f}" for parts_s in rounds))
    shares = [parts_s["training and validation"] / sum(parts_s.values()) for parts_s in rounds]
    print(f"{'training and validation':<56}", *(f"{share:6.1%}" for share in shares), end="")
    print(f"; median {statistics.median(shares):.1%}")


if __name__ == "__main__":
    main()
