"""How OpenMP's waiting affects training on the CPU, alone and beside busy loops, and which launches are flagged.

Run it on a quiet machine. Each figure is a fresh process, and the settings take turns.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from segbench_lib import params
from segbench_lib.devices import open_device
from segbench_lib.devices.registry import SHORT_SPIN
from segbench_lib.host import core_count

WAITING = {
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"},
    "short spin (ours)": SHORT_SPIN,
    "shorter spin": SHORT_SPIN | {"GOMP_SPINCOUNT": "1000"},
    "passive": {"OMP_WAIT_POLICY": "PASSIVE"},
}


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def launch(workdir: str, recipe: str) -> None:
    device = open_device("cpu")
    from segbench_lib.training import Screening

    settings = params.load("quick", {"autotune": "off"}, workdir)
    epochs = Screening(device, settings, recipe).time_epochs(2, most_s=1.5)
    rate = sum(epoch.samples for epoch in epochs) / sum(epoch.train_s for epoch in epochs)
    print(json.dumps([rate, any(epoch.load and epoch.load.disturbed for epoch in epochs)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="alone")
    parser.add_argument("--busy-rounds", type=int, default=2, help="beside one busy loop for each core")
    parser.add_argument("--recipe", default="reference")
    parser.add_argument("--launch", metavar="WORKDIR", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.launch:
        launch(arguments.launch, arguments.recipe)
        return
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "GOMP_", "KMP_"))}
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, __file__, "--launch", workdir, "--recipe", arguments.recipe]
        for loops, rounds in ((0, arguments.rounds), (core_count(), arguments.busy_rounds)):
            found = defaultdict(list)
            with busy_loops(loops):
                for number in range(rounds):
                    for name in list(WAITING)[:: -1 if number % 2 else 1]:
                        variables = plain | WAITING[name] | {"TQDM_DISABLE": "1"}
                        printed = subprocess.check_output(command, env=variables, text=True)
                        found[name].append(json.loads(printed.splitlines()[-1]))
            print(f"Beside {loops} busy loops, on {core_count()} cores:")
            for name, launches in found.items():
                rates, flags = zip(*launches, strict=True)
                print(
                    f"  {name:<18} {statistics.median(rates):7.1f} samples/s ({min(rates):.1f} to {max(rates):.1f}); "
                    f"{sum(flags)} of {rounds} flagged",
                    flush=True,
                )


if __name__ == "__main__":
    main()
