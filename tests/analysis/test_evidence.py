"""Loading records as tables, and the names that the package exports."""

import importlib
import pkgutil

import made_up
import numpy as np
import pytest
from made_up import Card, records
from reading import load, said

from segbench_lib import InputError, analysis


def test_scores_come_from_the_confusion_matrix(tmp_path):
    changes = {"test.mean_iou": 0.95, "test.confusion": np.roll(np.eye(3, dtype=int), 1, 0).tolist()}
    run = load(tmp_path, records([Card("Ash", 400, seeds=1, changes=changes)])).results.iloc[0]
    assert (run.mean_iou, run.unlearned) == (0, made_up.CLASSES)


def test_the_warm_ups_of_restarts_are_not_added_up(tmp_path):
    restarted = {"format": 1, "timing.resumed_at_epochs": [3, 9], "timing.parts_s.warm_up": 90}
    assert load(tmp_path, records([Card("Ash", 400, changes=restarted)])).results.warm_up_s.tolist() == [30] * 5


def test_a_folder_that_does_not_exist_is_refused(tmp_path):
    assert analysis.load(None, tmp_path).results.empty
    made_up.write(tmp_path, records([Card("Ash", 400, seeds=1)]))
    with pytest.raises(InputError, match="Did you mean 'quick'"):
        analysis.load("quikc", tmp_path)


def test_every_table_has_the_identifying_columns_and_a_copy_counts_once(tmp_path):
    evidence = load(tmp_path, records([Card("Ash", 400, seeds=2)]) * 2)
    for name, rows in {"results": 2, "epochs": 40, "classes": 6, "latencies": 8}.items():
        assert getattr(evidence, name)[["machine", "hardware", "device", "recipe", "seed", "cards"]].shape == (rows, 6)
    assert "latencies" in evidence._repr_html_() and "segbench import" in said(evidence)


def test_every_documented_name_is_its_function_even_once_all_modules_are_loaded():
    for module in pkgutil.iter_modules(analysis.__path__):
        importlib.import_module(f"segbench_lib.analysis.{module.name}")
    assert [getattr(analysis, name).__qualname__ for name in analysis.__all__] == analysis.__all__


def test_an_experiment_without_a_setting_is_named_for_having_none(tmp_path):
    cards = [Card("Ash", 400, seeds=2), Card("Ash", 400, seeds=1, changes={"params.augment": "flip"})]
    assert load(tmp_path, records(cards)).results.experiment.unique().tolist() == ["augment none", "augment flip"]
