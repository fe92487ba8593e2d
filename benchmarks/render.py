"""Processor time and peak memory of rendering made-up records: of the command, and of its kernel.

python benchmarks/render.py [--cards 10] [--seeds 5]      each card has two recipes, so that is 100 records
"""

import argparse
import contextlib
import io
import resource
import tempfile
from pathlib import Path

import made_up
from made_up import Card

from segbench_lib.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    cards = [
        Card(f"Card {number}", (200 + 20 * number) * gain, recipe=recipe, seeds=arguments.seeds)
        for number in range(arguments.cards)
        for recipe, gain in (("reference", 1), ("tuned", 2))
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        status = main(["render", "--workdir", str(made_up.write(Path(folder), made_up.records(cards)))])
        size_mb = (Path(folder) / "report" / "report.html").stat().st_size / 1e6
    for name, who in (("Command", resource.RUSAGE_SELF), ("Kernel", resource.RUSAGE_CHILDREN)):
        used = resource.getrusage(who)
        print(f"{name}: {used.ru_utime + used.ru_stime:.1f} CPU seconds, {used.ru_maxrss / 1024:.0f} MiB")
    print(f"HTML: {size_mb:.1f} MB")
    raise SystemExit(status)
