"""The audit of the published study."""

import made_up
import numpy as np
import pytest
from made_up import Card, records
from reading import tables, text

from segbench_lib import analysis, params
from segbench_lib.data.classes import TAG_SETS
from segbench_lib.records.importing import import_files
from segbench_lib.report.study import CLASSES, audit


def check_audit(evidence):
    runs, findings = audit(evidence)
    lazy = runs.iloc[1]
    assert (round(lazy.step_tflops), round(lazy.top_inference_tflops), lazy.peak_tflops) == (1476, 1208, 432)
    assert runs.train_samples_per_s.round(1).tolist() == [12.0, 11.2, 10.8]
    common = {"host-bound", "leakage", "not a true peak", "too few seeds"}
    assert all(common <= set(flags) for flags in runs["flags"])
    found = [set(flags) - common - {"unlearned classes"} for flags in runs["flags"]]
    assert found == [set(), {"above the peak", "contradicted by wall time"}, {"contradicted by wall time"}]


def test_the_published_study_is_left_out_unless_it_is_the_subject(tmp_path):
    evidence = analysis.load(None, tmp_path)
    check_audit(evidence)
    brief = analysis.published(evidence)
    assert not text(brief) and "published-audit" in tables(brief)
    made_up.write(tmp_path, records([Card("Ash", 400, seeds=1)]), "study")
    assert 'id="published-audit"' in analysis.published(analysis.load("study", tmp_path)).markup
    assert [tag.name for tag in TAG_SETS["study"]] == CLASSES


def test_the_studys_own_files_are_audited_and_drawn(tmp_path, shared):
    import_files([shared / "study-results"] * 2, params.load("quick", {}, tmp_path))
    evidence = analysis.load("quick", tmp_path)
    check_audit(evidence)
    section = analysis.published(evidence)
    assert "0.866, 0.870 and 0.858" in text(section) and 'id="published-curves"' in section.markup
    ious = np.array([row[1:4] for row in tables(section)["published-class-iou-table"][1:]])
    assert ious.mean(0) == pytest.approx([0.781, 0.791, 0.730], abs=1e-3) and evidence.results.empty
