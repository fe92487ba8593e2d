"""How `make bench` sizes itself. Its figures are not tested."""

import time

import comparisons
import pytest
import speed
import torch
from stock import Stock

from segbench_lib import params
from segbench_lib.records.schema import Candidate, Recipe
from segbench_lib.training import autotune
from segbench_lib.training.monitor import Monitor


@pytest.mark.parametrize(("gib", "batch"), [(139, 32), (79, 32), (39.4, 16), (23.6, 16), (15.7, 8), (7.8, 4), (2, 1)])
def test_the_batch_fits_the_card(gib, batch):
    assert comparisons.batch_for(gib * 2**30) == batch


def test_a_search_that_is_out_of_time_stops_at_the_first_candidate_that_works(cpu, monkeypatch):
    tried = []

    def time_recipe(monitor, settings, recipe):
        tried.append(recipe.label)
        if recipe.label == "c":
            raise RuntimeError
        return Candidate(recipe=recipe, step_ms=1, inference_ms=1)

    monkeypatch.setattr(comparisons, "time_recipe", time_recipe)
    monkeypatch.setattr(cpu, "candidates", lambda _: [Recipe(label=label) for label in "abc"])
    assert comparisons.search(Monitor(cpu), params.load("smoke"), -1).recipe.label == "b" and tried == ["c", "b"]
    assert comparisons.search(Monitor(cpu), params.load("smoke"), 1e9).recipe.label == "a"


@pytest.mark.parametrize("model", ["unet", "segformer"])
def test_a_cpu_compiles_the_winner_of_its_uncompiled_search(cpu, monkeypatch, tmp_path, model):
    def measure(_, recipe):
        assert not recipe.compiler
        time_ms = 2 if recipe.channels_last else 1
        return Candidate(recipe=recipe, step_ms=time_ms, inference_ms=time_ms)

    monkeypatch.setattr(autotune.Autotuner, "_measure", measure)
    monkeypatch.setattr(autotune.Autotuner, "_side_by_side", lambda _, timed, fits: timed)
    settings = params.load("smoke", {"compile": "on", "autotune": "auto", "model": model}, tmp_path)
    chosen = comparisons.search_as_a_long_run(cpu, settings).recipe
    assert (chosen.channels_last, chosen.compiler) == (False, "inductor")


def test_the_limit_keeps_what_was_measured():
    found = {}
    with speed.time_limit(0.2, found):
        found["first"] = 1
        time.sleep(30)
        found["second"] = 2
    assert found == {"first": 1, "finished": False}


def test_stock_scales_its_loss_in_fp16(cpu):
    images, labels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8), torch.zeros(2, 32, 32)
    stock = Stock(cpu, 3, params.load("smoke"), images, labels, Recipe(precision="fp16"))
    seen = []

    def loss(*_):
        found = next(stock._model.parameters()).sum()
        found.register_hook(seen.append)
        return found

    stock._loss = loss
    stock.step()
    assert seen == [2**16]
