"""segbench against a bare loop of its own step, and against stock PyTorch at its best. Run by `make bench`.

The contenders take turns in one process, and each ratio is the median over rounds of that round's ratio.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from segbench_lib import InputError, RunError, params
from segbench_lib.devices import open_device
from segbench_lib.params.yaml_text import parse_pairs
from segbench_lib.pipeline.discovery import choose

ENDS_S = 20  # of the limit, for starting Python and for clearing up


class OutOfTime(BaseException):
    """Not an Exception, which a compiler would catch and report as its own."""


@contextlib.contextmanager
def time_limit(seconds: float, found: dict[str, Any]) -> Iterator[None]:
    """Nobody knows beforehand how long a compiler will take. What was measured by then is kept."""

    def stop(*_: object) -> None:
        raise OutOfTime

    found["finished"] = False
    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # again each second, since a finaliser may swallow it
    try:
        yield
        found["finished"] = True
    except OutOfTime:
        print("Time is up, and the rest is unmeasured. Run it again, with the compile cache filled, or give --minutes.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the first that is found")
    parser.add_argument("--json", action="store_true", help="print JSON alone; the table goes to standard error")
    parser.add_argument("--rounds", type=int, default=11, help="at most")
    parser.add_argument("--minutes", type=float, default=8, help="the limit on the whole")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as autotune=on")
    arguments = parser.parse_args()
    if not sys.stdout.isatty():
        os.environ["TQDM_DISABLE"] = "1"
    found: dict[str, Any] = {}
    total_s = 60 * arguments.minutes
    try:
        with (
            tempfile.TemporaryDirectory() as workdir,
            contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout),
            time_limit(max(total_s - ENDS_S, 1), found),
        ):
            device = open_device(arguments.device or next(iter(choose(params.load()))))
            from comparisons import run_all, settings_for

            from segbench_lib.training.failures import explained

            settings = settings_for(device, parse_pairs(arguments.set), workdir)
            with explained(device, settings.batch_size):
                run_all(device, settings, max(arguments.rounds, 1), total_s, found)
    except (InputError, RunError) as error:
        print(f"segbench: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    if arguments.json:
        print(json.dumps(found, indent=1))
    return 0 if found["finished"] and found.get("parity_passed", True) else 1


if __name__ == "__main__":
    sys.exit(main())
