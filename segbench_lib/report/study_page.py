"""The first page of a report on the published study alone: what the audit finds, and what the figures support."""

import pandas as pd

from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.next_steps import NextStep
from segbench_lib.report.first_page import FirstPage
from segbench_lib.report.markup import MARK
from segbench_lib.report.plots import Bar
from segbench_lib.report.study import audit
from segbench_lib.report.wording import DecisionRow, Phrase
from segbench_lib.units import duration, number


def study_page(evidence: Evidence) -> FirstPage:
    """Word the audit of the study's three runs."""
    runs = audit(evidence)[0].query("is_known")
    base = runs.iloc[0]
    fastest = runs.loc[runs.step_samples_per_s.idxmax()]
    claim = f"{fastest.step_samples_per_s / base.step_samples_per_s:.0f}×"
    finding = "No. The study's timer stopped before the card had finished its work."
    if "above the peak" in fastest.step_tflops_flags:
        needed = number(fastest.step_tflops)
        finding += f" That speed takes {needed} TFLOP/s of arithmetic, and the card can do {fastest.peak_tflops:,g}."
    by_wall_clock = fastest.train_samples_per_s / base.train_samples_per_s
    finding += f" By the wall clock it ran at {by_wall_clock:.2f}× the {base.entrant}'s speed, which ranks neither."
    return FirstPage(
        title=f"Does {fastest.hardware} train {claim} as fast as the {base.entrant}?",
        byline="An audit of B. M. Shah's study of a UNet on street scenes. Figures are published, not measured here.",
        finding=finding,
        headings=["To", "Choose", "The study reports", "What can be said"],
        decisions=_uses(runs, base, fastest, claim),
        sentences=[
            "So these figures are no reason to buy either card. “Lazy” and “eager” are two ways to run one Gaudi."
        ],
        chart={
            "Training as reported, images a second": _bars(runs, "step_samples_per_s"),
            "Training by the wall clock, images a second": _bars(runs, "train_samples_per_s"),
            "Memory of the card, GiB": _bars(runs, "capacity_gib"),
            "Memory taken as reported, GiB": _bars(runs, "peak_memory_reserved_gb"),
        },
        caption=f"One run each. Hatched bars ({MARK}) cannot rank the cards, as the table says.",
        next_step=NextStep("Time both cards, ten minutes each", "segbench screen --profile study"),
    )


def _uses(runs: pd.DataFrame, base: pd.Series, fastest: pd.Series, claim: str) -> list[DecisionRow]:
    """Give a row to each use of a card that the study speaks of."""

    def each(texts: pd.Series) -> list[str]:
        return [f"{name}: {text}" for name, text in zip(runs.entrant, texts, strict=True)]

    def row(question: str, to: str, reported: Phrase, supported: Phrase) -> DecisionRow:
        return DecisionRow(question, Phrase([to]), Phrase(["No choice yet"]), reported, supported)

    on_host = f"wall time, mostly the CPU's: timed steps were at most {runs.fed_share.max():.0%} of it"
    serving = f"{fastest.top_inference_samples_per_s / base.top_inference_samples_per_s:.0f}×"
    return [
        row(
            "training_speed",
            "Train at scale",
            Phrase([f"{fastest.entrant}, by {claim}"]),
            Phrase(each(runs.train_samples_per_s.map("{:.1f} images/s".format)), on_host),
        ),
        row(
            "first_epoch",
            "Try ideas quickly",
            Phrase(
                each(runs.total_training_time_sec.map(duration).str.replace(" ", "\N{NO-BREAK SPACE}")),
                "for one training",
            ),
            Phrase(["These times are real"], "but mostly the CPU's, and of one run each"),
        ),
        row(
            "inference_speed",
            "Serve the most images",
            Phrase([f"{fastest.entrant}, by {serving}"]),
            Phrase(["Nothing"], "the same faulty timer was used"),
        ),
        row(
            "memory",
            "Train larger networks",
            Phrase(each(runs.headroom_gib.map("{:.1f} GiB free".format))),
            Phrase(["Nothing"], "a Gaudi takes nearly all its memory at the start, whatever it needs"),
        ),
    ]


def _bars(runs: pd.DataFrame, column: str) -> list[Bar]:
    flags = runs.get(f"{column}_flags", [()] * len(runs))
    return [
        Bar(name, value, is_flagged=bool(own))
        for name, value, own in zip(runs.entrant, runs[column], flags, strict=True)
    ]
