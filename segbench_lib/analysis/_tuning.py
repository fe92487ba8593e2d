"""Tuning: what each strategy found, and what it cost."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from segbench_lib._units import duration, number, plural
from segbench_lib.analysis import _plots
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._html import (
    Cell,
    Entry,
    Html,
    bullets,
    cell,
    heading,
    join,
    listing,
    paragraph,
    percent,
    table,
)
from segbench_lib.analysis._sensitivity import sensitivity
from segbench_lib.analysis._statistics import Ratio, centre, ratio
from segbench_lib.records._tuning import Range, Setting, Strategy, Trial, TuningRecord

# Not the devices' colours: these are strategies.
_LOOKS = {"grid": ("#8c9bab", "s"), "random": ("#b8860b", "^"), "bayesian": ("#1b1f24", "o")}
_PUBLISHED = (
    'Habana Labs and SigOpt, "Accelerating Model Training with Habana Gaudi Processors and SigOpt Hyperparameter'
    ' Optimization"'
)
_PUBLISHED_ROWS: list[list[Entry]] = [
    ["grid search", "28%", 85_413],
    ["SigOpt, on top of the grid's result", "a further 6%", 21_333],
]


@_plots.styled
def tuning(evidence: Evidence) -> Html:
    """Default, grid, random and Bayesian side by side. Empty where no tuning has run."""
    if not evidence.tunings:
        return Html()
    caption = (
        "Published, for another workload (MLPerf Training 1.1 on up to 256 Gaudi cards), and so for scale only. From"
        f" {_PUBLISHED}."
    )
    return join(
        heading("Tuning for time to accuracy"),
        _diagram(),
        map(show_tuning, evidence.tunings),
        table("tuning-published", caption, ["Method", "Cut in training time", "Accelerator-hours"], _PUBLISHED_ROWS),
    )


@_plots.styled
def show_tuning(found: TuningRecord | Strategy | None) -> Html:
    """A finished study in full, or the trials of one strategy."""
    if found is None:
        return paragraph("The profile leaves this strategy out (setting: tune.strategies).")
    if isinstance(found, Strategy):
        rows: list[list[Entry]] = [
            [_settings(t.settings), t.purpose, t.state, t.epochs, t.best_miou, t.device_s] for t in found.trials
        ]
        return join(
            table(
                "trials", "Trials.", ["Settings", "Purpose", "Outcome", "Epochs", "Best mIoU", "Device time (s)"], rows
            ),
            _rounds(found),
        )
    data = f"{found.data_name}" if found.data_origin == "generated" else f"the dataset {found.data_name}"
    devices = listing(
        dict.fromkeys(trial.device for strategy in found.strategies.values() for trial in strategy.trials)
    )
    spent = [f"{duration(3600 * one.device_hours)} for {name} search" for name, one in found.strategies.items()]
    return join(
        paragraph(
            f"Measured with {found.model} under {found.recipe} on {devices or 'no device'}; data: {data}.",
            f"The objective is {found.objective} to a validation mIoU of {found.target_miou:.3f} ({found.target_rule}),"
            f" within {plural(found.max_epochs, 'epoch')}.",
        ),
        bullets([("Result.", _conclusion(found)), ("Cost.", f"Device time was {listing(spent)}.")], "tuning-answers"),
        _comparison(found),
        _best_so_far(found),
        [_rounds(strategy) for strategy in found.strategies.values()],
        sensitivity(found),
    )


def _diagram() -> Html:
    boxes = {
        "Propose": (0.12, 0.6, "Optuna's TPE picks settings in the space"),
        "Train": (0.38, 0.6, "to the target, or until hopeless"),
        "Confirm": (0.64, 0.6, "the round's best, on fresh seeds"),
        "Report": (0.89, 0.6, "the confirmed best"),
    }
    arrows = [
        ("Propose", "Train", "", 0.0),
        ("Train", "Confirm", "", 0.0),
        ("Confirm", "Report", "", 0.0),
        ("Train", "Propose", "inner loop: next trial", 0.55),
        ("Confirm", "Propose", "outer loop: the gain is over 1%, so refine the space", -0.42),
    ]
    return _plots.diagram(
        "tuning-loops", "The two loops of the Bayesian search. The outer one is the evaluator.", boxes, arrows, 1.9
    )


def _settings(settings: Mapping[str, Setting]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {value if isinstance(value, str) else f'{value:g}'}"
        for name, value in settings.items()
    )


def _costs(trials: Sequence[Trial]) -> list[float]:
    """What was measured. The penalty that guides a search is never reported as a result."""
    return [trial.cost if trial.state == "reached" and trial.cost else math.inf for trial in trials]


def _against_default(record: TuningRecord, judged: Sequence[Trial]) -> Ratio | None:
    return ratio(_costs(judged), _costs(record.default_judged)) if judged else None


def _conclusion(record: TuningRecord) -> str:
    if record.winner == "default":
        return "No strategy's winner beat the default settings on fresh seeds."
    strategy = record.strategies[record.winner]
    text = f"On fresh seeds the best settings were those of {record.winner} search ({_settings(strategy.best or {})})."
    found = _against_default(record, strategy.judged)
    if found is None or found.low is None or found.high is None:
        return f"{text} Too many seeds missed the target to give a reduction."
    if found.high >= 1:
        return f"{text} Against the default it is too close to call: they need {found} as many {record.objective}."
    return (
        f"{text} They need {1 - found.value:.0%} fewer {record.objective} than the default (95% interval"
        f" {1 - found.high:.0%} to {1 - found.low:.0%})."
    )


def _comparison(record: TuningRecord) -> Html:
    def cost(judged: Sequence[Trial]) -> Cell:
        costs = _costs(judged)
        if not costs or math.isinf(centre(costs)):
            return Cell(None, f"{sum(map(math.isinf, costs))} of {len(costs)} missed" if costs else "no winner")
        return cell(centre(costs))

    def every_seed(judged: Sequence[Trial]) -> str:
        return ", ".join("miss" if math.isinf(value) else number(value, 2) for value in _costs(judged))

    default = record.default_judged
    rows: list[list[Entry]] = [
        ["default", _settings(record.default), cost(default), every_seed(default), None, None, None, None]
    ]
    for name, strategy in record.strategies.items():
        found = _against_default(record, strategy.judged)
        cut = percent(1 - found.value if found else None)
        if found and found.low and found.high:
            cut = Cell(
                cut.value,
                f"{100 * (1 - found.value):.0f} ({100 * (1 - found.high):.0f} to {100 * (1 - found.low):.0f})",
            )
        repay: Entry = None
        if found:
            saved_s = statistics.fmean(t.device_s for t in default) - statistics.fmean(
                t.device_s for t in strategy.judged
            )
            repay = math.ceil(3600 * strategy.device_hours / saved_s) if saved_s > 0 else Cell(None, "never")
        rows.append(
            [
                name,
                _settings(strategy.best or {}),
                cost(strategy.judged),
                every_seed(strategy.judged),
                cut,
                len(strategy.trials),
                strategy.device_hours,
                repay,
            ]
        )
    uncharged = {id(t): t.device_s for t in [*record.baseline, *default]} | {
        (t.seed, repr(t.settings)): t.device_s
        for s in record.strategies.values()
        for t in s.judged
        if t.settings != record.default
    }
    caption = (
        f"Each winner on the same {plural(len(default), 'fresh seed')}. Device-hours charge misses, pruned trials,"
        f" compilation and reruns; setting the target and this judging took {number(sum(uncharged.values()) / 3600)}"
        " more, charged to none. Tuning is repaid when the device time that it saves has covered its own."
    )
    columns = [
        "Strategy",
        "Best settings",
        f"{record.objective.capitalize()} to target",
        "Each seed",
        "Reduction (%, 95% interval)",
        "Trials",
        "Device-hours",
        "Trainings to repay",
    ]
    return table("tuning", caption, columns, rows)


def _best_so_far(record: TuningRecord) -> Html:
    figure, (axis,) = _plots.canvas(2.6)
    keys = []
    for name, strategy in record.strategies.items():
        colour, marker = _LOOKS.get(name, (_plots.GREY, "o"))
        spent = np.cumsum([trial.device_s for trial in strategy.trials]) / 3600
        costs = [
            cost if trial.purpose == "search" else math.inf
            for trial, cost in zip(strategy.trials, _costs(strategy.trials), strict=True)
        ]
        axis.step(spent, np.minimum.accumulate(costs) if costs else [], where="post", color=colour)
        axis.plot(
            [strategy.device_hours],
            [centre(_costs(strategy.judged)) if strategy.judged else math.inf],
            marker,
            color=colour,
            markersize=7,
        )
        keys.append(_plots.key(name, colour, marker))
    if math.isfinite(default := centre(_costs(record.default_judged))):
        axis.axhline(default, color="black", linestyle=":", linewidth=1)
        keys.append(_plots.key("default", "black", line=":"))
    axis.set(
        xlabel="Device-hours spent", ylabel=f"{record.objective.capitalize()} to target", xlim=(0, None), ylim=(0, None)
    )
    _plots.legend(figure, keys)
    return _plots.finish(
        "tuning-progress",
        "Best trial so far against hours spent. A line is too kind, being the luckiest seed of many; each mark is that"
        " winner on fresh seeds.",
        figure,
    )


def _span(name: str, span: Range) -> str:
    return f"{name.replace('_', ' ')} " + (
        "/".join(map(str, span.choices)) if span.choices else f"{span.low:g} to {span.high:g}"
    )


def _rounds(strategy: Strategy) -> Html:
    rows: list[list[Entry]] = [
        [
            str(at),
            "; ".join(_span(*item) for item in found.space.items()),
            found.trials,
            percent(found.gain),
            percent(found.detectable_gain),
            found.outcome,
        ]
        for at, found in enumerate(strategy.rounds, 1)
    ]
    caption = (
        "The evaluator's rounds. A gain counts only if confirmed; very slow reruns are cut off, so a large gain is"
        " understated. The smallest that the seeds could show is the true gain that they would confirm four times in"
        " five."
    )
    return table(
        "tuning-rounds",
        caption,
        ["Round", "Space", "Trials", "Gain seen (%)", "Smallest the seeds could show (%)", "Outcome"],
        rows,
    )
