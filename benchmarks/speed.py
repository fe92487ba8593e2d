"""segbench against a bare loop of its own step, and against stock PyTorch at its best. Run by `make bench`.

The contenders take turns in one process, and each ratio is the median over rounds of that round's ratio.
"""

import argparse
import contextlib
import gc
import json
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from segbench_lib import InputError, RunError, data, params
from segbench_lib.devices import open_device
from segbench_lib.interference import InterferenceWatch
from segbench_lib.params.profiles import parse_pairs
from segbench_lib.records.schema import Candidate, Recipe

Work = Callable[[], object]
Rounds = Callable[[], Iterator[int]]
GIB_A_SAMPLE = 1.1  # `reference` at the study's size, measured on an H200
EPOCH_S = 5
TURN_S = 0.4
ENDS_S = 20  # of the limit, for starting Python and for clearing up


class OutOfTime(BaseException):
    """Not an Exception, which a compiler would catch and report as its own."""


def rounds_within(most: int, most_s: float) -> Iterator[int]:
    """The numbers of the rounds: at least three, and more while there is time."""
    start = time.monotonic()
    for number in range(most):
        if number < 3 or time.monotonic() - start < most_s:
            yield number


def take_turns(clock: Any, contenders: dict[str, Work], rounds: Iterable[int], calls: int) -> dict[str, list[float]]:
    """Median seconds a call, for each round. The order flips each round, so that drift favours nobody."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in rounds:
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(statistics.median(clock.time(contenders[name]) for _ in range(calls)))
    return times


def compare(title: str, times: dict[str, list[float]], samples: dict[str, int]) -> float:
    """Print both rates, and return the first contender's over the second's."""
    rates = {name: [samples[name] / seconds for seconds in found] for name, found in times.items()}
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"{title}: {statistics.median(ratios):.3f} ({len(ratios)} rounds, {min(ratios):.2f} to {max(ratios):.2f})")
    for name, found in rates.items():
        print(f"  {name:<44} {statistics.median(found):9.1f} samples/s ({min(found):.1f} to {max(found):.1f})")
    return statistics.median(ratios)


def pipeline_over_bare(run: Any, clock: Any, rounds: Iterable[int]) -> tuple[float, float]:
    """A real epoch (data, scores, monitors, progress bar, validation aside) against steps on one batch.

    Returns the ratio of their rates, and the epoch's seconds.
    """
    trainer = run._trainer
    engine, loop = trainer.engine, trainer.loop
    batch, batches = loop.first_batch(), loop.epoch_batches(0)

    def bare() -> None:
        engine.start_training()
        for _ in batches:
            engine.step(*batch)

    times: dict[str, list[float]] = {"epoch": [], "bare loop": []}
    for number in rounds:
        for name in list(times)[:: -1 if number % 2 else 1]:
            if name == "epoch":
                with run._monitor.power(), run._console.bar("epoch", len(batches)) as bar:
                    times[name].append(trainer.train(clock, number, on_step=bar.update)[0].train_s)
            else:
                times[name].append(clock.time(bare))
                engine.metrics.total(engine.group)
    samples = {"epoch": sum(map(len, batches)), "bare loop": len(batches) * loop.batch_size}
    return compare(f"Epoch over bare loop, {run.recipe.label}", times, samples), statistics.median(times["epoch"])


def evidence_share(run: Any, epoch_s: float) -> float:
    """What reading the signs of a disturbance costs, over an epoch. It is read outside the epoch's own clock."""
    trainer, times_s = run._trainer, []
    for _ in range(200):
        start = time.perf_counter()
        run._monitor.load(InterferenceWatch(trainer._own_pids))
        times_s.append(time.perf_counter() - start)
    median_s = statistics.median(times_s)
    print(
        f"Gathering evidence of load: {1e3 * median_s:.2f} ms ({1e3 * min(times_s):.2f} to {1e3 * max(times_s):.2f}), "
        f"{median_s / epoch_s:.3%} of an epoch of {epoch_s:.2f} s"
    )
    return median_s / epoch_s


def batch_for(free_bytes: int) -> int:
    """The study's batch, halved until `reference` fits with room to spare."""
    fitting = (batch for batch in (32, 16, 8, 4, 2) if (1 + GIB_A_SAMPLE * batch) * 2**30 <= 0.85 * free_bytes)
    return next(fitting, 1)


def settings_for(device: Any, overrides: dict[str, Any], workdir: str) -> params.Params:
    if device.kind == "cpu":
        # As in a run long enough to compile, since stock is compiled too.
        return params.load("quick", {"generated_frames": 36, "compile": "on"} | overrides, workdir)
    size = {"generated_frames": 40, "generated_height": 600, "generated_width": 800}
    batch_size = batch_for(device.capacity_bytes)
    return params.load("study", {"data": None, "split": "frame", "batch_size": batch_size} | size | overrides, workdir)


def time_recipe(device: Any, clock: Any, settings: params.Params, recipe: Recipe) -> Candidate:
    import torch

    from segbench_lib.models import build_model
    from segbench_lib.training.engine import Engine

    dataset = data.prepare(settings)
    classes = len(dataset.info.classes)
    numbers = [number % dataset.size("train") for number in range(settings.batch_size)]
    images, labels = (torch.from_numpy(part).to(device.torch_device) for part in dataset.batch("train", numbers))
    engine = Engine(device, build_model(settings.model, classes, settings.width), classes, settings, recipe)

    def median_ms(work: Work) -> float:
        return 1e3 * statistics.median([clock.time(work) for _ in range(6)][3:])

    engine.start_training()
    step_ms = median_ms(lambda: engine.step(images, labels))
    engine.start_evaluating()
    return Candidate(recipe=recipe, step_ms=step_ms, inference_ms=median_ms(lambda: engine.predict(images)))


def search(device: Any, clock: Any, settings: params.Params, most_s: float) -> Candidate:
    """A run's own search has no limit on its time. This one has, so it starts with the most rewritten candidate."""
    from segbench_lib.training import autotune

    timed: list[Candidate] = []
    start = time.monotonic()
    for recipe in reversed(autotune.candidates(device, settings)):
        if any(found.step_ms for found in timed) and time.monotonic() - start > most_s:
            print(f"  {recipe.label}: no time to try it")
            continue
        try:
            timed.insert(0, time_recipe(device, clock, settings, recipe))
            print(f"  {recipe.label}: a step {timed[0].step_ms:.1f} ms, inference {timed[0].inference_ms:.1f} ms")
        except RuntimeError as error:
            timed.insert(0, Candidate(recipe=recipe, problem=f"raised {type(error).__name__}"))
            print(f"  {recipe.label}: {timed[0].problem}")
        if recipe.graphs:
            device.forget_compiled()  # or its graphs' memory would stay reserved
        release(device)
    fastest = autotune.fastest(timed)
    return next(found for found in timed if found.recipe == fastest)


def search_as_a_long_run(device: Any, settings: params.Params) -> Candidate:
    """A CPU times its candidates uncompiled, and compiles stock's best rival. Compiling all takes too long."""
    from segbench_lib.training import autotune
    from segbench_lib.training.steps import Steps

    run = Steps(device, data.prepare(settings), settings.changed(compile="off"), "tuned", 1)
    compiled = {recipe.label: recipe for recipe in autotune.offered(device, run._config.network, settings)}
    return Candidate(recipe=compiled[autotune.challenger(run._candidates).label])


def release(device: Any) -> None:
    gc.collect()
    device.release_memory()


def warmed_up(device: Any, settings: params.Params, recipe: str, timed: Candidate | None) -> Any:
    """A run's steps. Where a step's time is known, an epoch is cut to about `EPOCH_S`."""
    from segbench_lib.training.steps import Steps

    if timed and timed.step_ms:
        steps = min(max(1e3 * EPOCH_S / timed.step_ms, 4), 65)
        crops = math.ceil(steps * settings.batch_size / (0.7 * settings.generated_frames))
        settings = settings.model_copy(update={"crops_per_frame": crops})
    run = Steps(device, data.prepare(settings), settings, recipe, 1, timed.recipe if timed else None)
    run.warm_up()
    return run


def against_stock(run: Any, clock: Any, rounds: Rounds, found: dict[str, Any]) -> None:
    from stock import Stock

    config, engine = run._config, run._trainer.engine
    device = config.device
    images, labels = run._trainer.loop.first_batch()
    stocks = Stock.contenders(device, len(config.dataset.info.classes), config.params, images, labels)
    ours = f"tuned: {run.recipe.label}{', compiled' * bool(run.recipe.compiler)}"

    def race(title: str, work: Work, stock_work: Callable[[Stock], Work], samples: int) -> tuple[float, Stock]:
        works = {f"stock: {stock.label}": stock_work(stock) for stock in stocks}
        slowest_s = max([clock.time(warm) for _ in range(4)][-1] for warm in (work, *works.values()))
        calls = min(max(int(TURN_S / slowest_s), 1), 15)
        heats = take_turns(clock, works, range(3), calls)
        best = min(heats, key=lambda label: statistics.median(heats[label]))
        times = take_turns(clock, {ours: work, best: works[best]}, rounds(), calls)
        return compare(title, times, dict.fromkeys(times, samples)), stocks[list(works).index(best)]

    def train_peak(step: Work) -> int:
        """The most that steps hold beyond what was held before them."""
        gc.collect()
        device.reset_peak_memory()  # first, since it recounts what recorded graphs hold
        held = device.memory().allocated_bytes
        clock.time(lambda: [step() for _ in range(3)])
        return (device.memory().peak_allocated_bytes or held) - held

    engine.start_training()
    step = partial(engine.step, images, labels)
    found["train_over_stock"], best = race("Training over stock", step, lambda stock: stock.step, len(images))
    # A process's memory does not fall between steps, so on a CPU there is nothing to compare.
    if device.kind != "cpu" and (stock_bytes := train_peak(best.step)):
        found["memory_over_stock"] = train_peak(step) / stock_bytes
        print(f"Training's working memory over stock: {found['memory_over_stock']:.3f}")
    engine.start_evaluating()
    for key, count in (("inference_over_stock", len(images)), ("inference_batch_1_over_stock", 1)):
        predict, stock_predict = partial(engine.predict, images[:count].clone()), partial(Stock.predictor, count=count)
        found[key], _ = race(f"Inference over stock, batch {count}", predict, stock_predict, count)


def measure(device: Any, settings: params.Params, most_rounds: int, total_s: float, found: dict[str, Any]) -> None:
    """Fills `found` as it goes, the figures that matter most first."""
    from segbench_lib.training.timing import Clock

    clock, on_card = Clock(device), device.kind != "cpu"
    rounds = partial(rounds_within, most_rounds, total_s / 20)
    found |= {"device": repr(device), "batch_size": settings.batch_size}
    print(device, f"Batches of {settings.batch_size}, at {settings.crop_height}x{settings.crop_width}", sep="\n")

    def epochs(run: Any, recipe: str) -> None:
        found[f"pipeline_over_bare_loop_{recipe}"], epoch_s = pipeline_over_bare(run, clock, rounds())
        found[f"load_evidence_over_epoch_{recipe}"] = evidence_share(run, epoch_s)

    best = None
    if settings.autotune == "auto":
        best = search(device, clock, settings, total_s / 5) if on_card else search_as_a_long_run(device, settings)
    run = warmed_up(device, settings, "tuned", best)
    found |= {"recipe": run.recipe.label, "warm_up_s": run._parts_s()["warm_up"]}
    print(f"Warm-up of tuned: {found['warm_up_s']:.1f} s{', after the search' if best else ''}")
    against_stock(run, clock, rounds, found)
    epochs(run, "tuned")
    check_parity = partial(run._parity, run.recipe)
    del run
    release(device)

    timed = time_recipe(device, clock, settings, device.reference()) if on_card else None
    epochs(warmed_up(device, settings, "reference", timed), "reference")
    found["pipeline_over_bare_loop"] = min(found[f"pipeline_over_bare_loop_{name}"] for name in ("reference", "tuned"))
    if best:  # a run's own search does this first
        release(device)
        found["parity_passed"] = bool((parity := check_parity()) and parity.passed)
        print(f"Parity of {best.recipe.label}: {'passed' if found['parity_passed'] else 'NOT passed'}")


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


def first_device() -> str:
    from segbench_lib.pipeline.discovery import choose

    return next(iter(choose(params.load())))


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
            device = open_device(arguments.device or first_device())
            from segbench_lib.training.failures import explained

            settings = settings_for(device, parse_pairs(arguments.set), workdir)
            with explained(device, settings.batch_size):
                measure(device, settings, max(arguments.rounds, 1), total_s, found)
    except (InputError, RunError) as error:
        print(f"segbench: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    if arguments.json:
        print(json.dumps(found, indent=1))
    return 0 if found["finished"] and found.get("parity_passed", True) else 1


if __name__ == "__main__":
    sys.exit(main())
