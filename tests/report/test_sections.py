"""The report's sections, and the notebooks' displays."""

import json
import subprocess
import sys

import made_up
import numpy as np
import pytest
from helpers import FORMATS, ROOT, read
from made_up import Card, records
from reading import load, said, tables, text

from segbench_lib import analysis
from segbench_lib.analysis.groups import GROUPS
from segbench_lib.analysis.validity import RULES
from segbench_lib.data.detect.mask_pairs import BY_POSITION
from segbench_lib.report import figures, markup, plots


@pytest.fixture
def undrawn(monkeypatch):
    """A figure is its caption and its panels' titles, since saving one is slow."""

    def figure(panels, name, caption=""):
        titles = [axis.get_title("left") for axis in np.ravel(panels) if hasattr(axis, "get_title")]
        return markup.Html(f"{caption} {titles}", name)

    monkeypatch.setattr(analysis, "figure", figure)
    monkeypatch.setattr(figures, "figure", figure)


def test_a_training_kernel_needs_neither_pandas_nor_matplotlib():
    script = f"""
import sys
sys.modules.update(pandas=None, scipy=None, seaborn=None, matplotlib=None)
from segbench_lib import analysis, records
from segbench_lib.records import schema
result = records.read_result({str(FORMATS / "results_cpu_reference_seed1.json")!r})
assert "passed" in analysis.show(result.parity).markup and "<img" in analysis.show_predictions(result).markup
assert "<img" in analysis.show_curves(result.history[:1]).markup
launch = schema.Launch.model_construct(run=result.run)
assert not analysis.show_predictions(launch).markup and "Not measured" in analysis.show(None).markup
assert "install pandas and scipy" in analysis.show_sweep(None, "batch").markup
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_caution_on_the_data_reaches_the_first_page(tmp_path):
    made = records([Card("Ash", 400, seeds=1, changes={"data.notes": ["Read 5 masks.", BY_POSITION]})])
    assert "Doubtful data. No name confirms" in said(load(tmp_path, made))


def test_failures_are_counted_on_the_first_page_and_each_reason_is_given_once(tmp_path):
    folder = made_up.write(tmp_path, records([Card("Ash", 400, seeds=1)])) / "executed" / "quick"
    for name, reason in (("a", "No memory."), ("b", "No driver."), ("c", "No memory.")):
        failure = {"format": 1, "name": name, "key": "k", "reason": reason, "notebook": f"{name}.ipynb"}
        (folder / f"failed_{name}.json").write_text(json.dumps(failure))
    page = text(analysis.summary(load(tmp_path, []), analysis.table([{"the": "chart"}], "decision")))
    assert page.index("3 runs failed.") < page.index("b failed. No driver.") < page.index("a and c failed. No memory.")


def test_a_recipe_that_is_none_of_its_candidates_claims_no_gain(tmp_path, undrawn):
    timed = [{"recipe": {"label": "stock"}, "step_ms": 2, "inference_ms": 1}]
    made = records([Card("Ash", 400, seeds=1, changes={"candidates": timed})])
    assert tables(analysis.setup(load(tmp_path, made)))["recipes"][1][-3:] == [1, "", ""]


def test_the_notebook_builds_the_same_parts_as_the_sections_do_alone(tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(plots, "curves", lambda *_: [])
    names = {"analysis": analysis, "evidence": (evidence := load(tmp_path, records([Card("Ash", 400, seeds=2)])))}
    cells = ["".join(cell["source"]) for cell in read(ROOT / "notebooks" / "05_report.ipynb")["cells"]]
    for section in ("summary", "quality"):
        *steps, last = next(cell for cell in cells if f"analysis.{section}(" in cell).splitlines()
        exec("\n".join(steps), names)
        assert eval(last, names) == getattr(analysis, section)(evidence)


def test_every_check_and_group_of_columns_has_its_words():
    assert list(markup.PHRASES["CHECKS"]) == list(dict.fromkeys(rule.check for rule in RULES.values()))
    assert list(markup.PHRASES["GROUPS"]) == list(GROUPS)


def test_a_readers_logarithmic_axis_has_plain_numbers():
    axes = analysis.panel(xscale="log")
    axes.plot([1, 1000], [0, 1])
    svg = analysis.figure(axes, "mine").files[0][1]
    assert ">1,000<" in svg and "mathdefault" not in svg
