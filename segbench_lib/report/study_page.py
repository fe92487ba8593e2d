"""The first page of a report on the published study alone: what the audit finds, and what the figures support."""

import pandas as pd

from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.next_steps import NextStep
from segbench_lib.report.first_page import FirstPage
from segbench_lib.report.markup import MARK
from segbench_lib.report.plots import Bar
from segbench_lib.report.study import audit
from segbench_lib.report.wording import DecisionRow, Phrase
from segbench_lib.units import duration, listing, number


def study_page(evidence: Evidence) -> FirstPage:
    """Word the audit of the study's three runs."""
    runs = audit(evidence)[0].query("is_known")
    base = runs.iloc[0]
    fastest = runs.loc[runs.step_samples_per_s.idxmax()]
    claim = f"{fastest.step_samples_per_s / base.step_samples_per_s:.0f}×"
    finding = f"No. The timer of {fastest.entrant} did not wait for the card."
    if "above the peak" in fastest.step_tflops_flags:
        needed = number(fastest.step_tflops)
        finding += f" That speed would need {needed} TFLOP/s, and the card's peak is {fastest.peak_tflops:,g}."
    by_wall_clock = fastest.train_samples_per_s / base.train_samples_per_s
    finding += f" By the wall clock it ran at {by_wall_clock:.2f}× the speed of the {base.entrant}."
    return FirstPage(
        title=f"Does {fastest.entrant} train {claim} as fast as the {base.entrant}?",
        byline="An audit of B. M. Shah's study of a UNet on street scenes. Figures are published, not measured here.",
        finding=finding,
        headings=["To", "Choose", "The study reports", "The wall clock supports"],
        decisions=_uses(runs, base, fastest, claim),
        sentences=[
            "So these figures are no reason to buy either card. “Lazy” and “eager” are two ways to run one Gaudi."
        ],
        chart={
            "Training as reported, images a second": _bars(runs, "step_samples_per_s"),
            "Training by the wall clock, images a second": _bars(runs, "train_samples_per_s"),
            "Memory of the card, GiB": _bars(runs, "capacity_gib"),
            "Peak memory in use as reported, GiB": _bars(runs, "peak_allocated_gib"),
        },
        caption=f"One run each. {MARK} fails one of this report's checks.",
        next_step=NextStep("Time both cards, ten minutes each", "segbench screen --profile study"),
    )


def _uses(runs: pd.DataFrame, base: pd.Series, fastest: pd.Series, claim: str) -> list[DecisionRow]:
    """Give a row to each use of a card that the study speaks of."""

    def each(texts: pd.Series) -> list[str]:
        return [f"{name}: {text}" for name, text in zip(runs.entrant, texts, strict=True)]

    def row(question: str, to: str, reported: Phrase, supported: Phrase) -> DecisionRow:
        return DecisionRow(question, Phrase([to]), Phrase(["No choice yet"]), reported, supported)

    shares = runs.fed_share.map("{:.0%}".format)
    on_host = f"images a second; timed steps fill only {listing(shares)} of an epoch, so this measures the host"
    serving = f"{fastest.top_inference_samples_per_s / base.top_inference_samples_per_s:.0f}×"
    return [
        row(
            "training_speed",
            "Train at scale",
            Phrase([f"{fastest.entrant}, by {claim}"]),
            Phrase(each(runs.train_samples_per_s.map("{:.1f}".format)), on_host),
        ),
        row(
            "first_epoch",
            "Prototype",
            Phrase(each(runs.total_training_time_sec.map(duration)), "for one training"),
            Phrase(["Those times"], "but they are mostly the host's, and of one run each"),
        ),
        row(
            "inference_speed",
            "Serve the most images",
            Phrase([f"{fastest.entrant}, by {serving}"]),
            Phrase(["Nothing"], "the same timer, and no wall time to check it by"),
        ),
        row(
            "memory",
            "Train larger networks",
            Phrase(each(runs.headroom_gib.map("{:.1f}".format)), "GiB free"),
            Phrase(["Nothing"], "peaks were read between steps, and a Gaudi reserves its memory at the start"),
        ),
    ]


def _bars(runs: pd.DataFrame, column: str) -> list[Bar]:
    flags = runs.get(f"{column}_flags", [()] * len(runs))
    return [
        Bar(name, value, is_flagged=bool(own))
        for name, value, own in zip(runs.entrant, runs[column], flags, strict=True)
    ]
