"""Choosing the settings of a recipe: the study's, or the fastest candidate that passes parity."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError, RunError, suggest
from segbench_lib.files import digest, locked, read_json, write_json
from segbench_lib.params import Params, TrainingSettings
from segbench_lib.records import (
    PACE_FREE_SETTINGS,
    STOCK,
    Candidate,
    Parity,
    Recipe,
    candidates_file,
    code_digest,
    fastest_stock,
)
from segbench_lib.training.distributed import ProcessGroup, world_size
from segbench_lib.training.engine import Engine, applicable
from segbench_lib.training.failures import MOST_DEATHS, compiler_fault, is_device_lost
from segbench_lib.training.loop import epoch_in_steps
from segbench_lib.training.provenance import environment, model_libraries
from segbench_lib.training.turns import in_turns

# A later candidate must win by more than timing noise, or reruns would differ in their arithmetic.
MARGIN = 1.05
# Candidates that share stock's training step, or its inference, time this far from it by chance.
NOISE = 1.02
# On a CPU, compiling takes each run about two minutes and the search four more, and saves a quarter of training.
REPAYING_S = 900.0
_SECONDS_EACH = 0.5
_LOCK_WAIT_S = 3000  # within the hour that other cards of a group wait
_REWRITE_WORDS = ("rewritten", "fused ReLU")


def default_recipe(device: Device, name: str, params: Params) -> Recipe:
    if name not in ("reference", "tuned"):
        raise InputError(f"There is no recipe '{name}'. {suggest(name, ['reference', 'tuned'])}")
    return device.reference() if name == "reference" else candidates(device, params)[0]


def candidates(device: Device, params: Params) -> list[Recipe]:
    return [
        recipe.but(fused_optimizer=recipe.fused_optimizer and device.can_fuse(params), bucket_views=world_size() > 1)
        for recipe in device.candidates({"auto": None, "on": True, "off": False}[params.compile])
        if not (recipe.training_graphs and params.accumulate > 1)  # a replay would overwrite the gradients so far
    ]


def offered(device: Device, network: nn.Module, params: Params) -> list[Recipe]:
    """Without those that come to the same for this network and optimiser, or a label for what is not done."""
    distinct: dict[Recipe, Recipe] = {}
    for wanted in candidates(device, params):
        recipe = applicable(wanted, network)
        if recipe != wanted:
            kept = [words for words in recipe.label.split(", ") if words not in _REWRITE_WORDS]
            recipe = recipe.but(label=", ".join(kept) or "plain")
        if recipe.is_stock or recipe.but(label="") not in distinct:
            distinct[recipe.but(label="")] = recipe
    return list(distinct.values())


def autotune(
    device: Device,
    group: ProcessGroup,
    network: nn.Module,
    dataset: Dataset,
    params: Params,
    setting: str,
    parity: Callable[[Recipe], Parity | None],
) -> list[Candidate]:
    """Candidates are timed once for a machine, a network and a batch, so that every seed runs the same recipe."""
    search = Autotuner(device, network, dataset, params, group.size, parity, group.processes_here())
    return group.gather(search.run(setting) if group.is_rank_zero else [])[0]


def fastest(timed: list[Candidate]) -> Recipe:
    """By the geometric mean of a training step and an inference batch. Neither may be slower than stock's."""
    working = [(one.recipe, one.step_ms, one.inference_ms) for one in timed if one.step_ms and one.inference_ms]
    if not working:
        problems = "; ".join(f"{candidate.recipe.label}: {candidate.problem}" for candidate in timed)
        raise RunError(f"No setting for `tuned` works here ({problems}). Lower batch_size, or run `segbench doctor`.")
    best, best_cost = working[0][0], math.inf
    most_step_ms = most_inference_ms = math.inf
    if (stock := fastest_stock(timed)) and stock.step_ms and stock.inference_ms:
        best, best_cost = stock.recipe, math.sqrt(stock.step_ms * stock.inference_ms)
        most_step_ms, most_inference_ms = NOISE * stock.step_ms, NOISE * stock.inference_ms
    for recipe, step_ms, inference_ms in working:
        cost = math.sqrt(step_ms * inference_ms)
        if cost * MARGIN < best_cost and step_ms <= most_step_ms and inference_ms <= most_inference_ms:
            best, best_cost = recipe, cost
    return best


def challenger(timed: list[Candidate]) -> Recipe:
    """What a CPU compiles beside stock. Compiling adds rewrites, so it may win even if it has lost so far."""
    winner, rivals = fastest(timed), [one for one in timed if not (one.recipe.is_stock or one.problem)]
    return fastest(rivals) if winner.is_stock and rivals else winner


@contextmanager
def _is_fatal(marker: Path) -> Iterator[bool]:
    """A vendor's runtime may end the process instead of raising. `marker` counts how often it has, in this block."""
    deaths = read_json(marker) if marker.exists() else 0
    write_json(marker, deaths + 1)
    try:
        yield deaths >= MOST_DEATHS
    finally:
        marker.unlink(missing_ok=True)


@dataclass
class Autotuner:
    device: Device
    network: nn.Module
    dataset: Dataset
    params: Params
    cards: int
    parity: Callable[[Recipe], Parity | None]
    own_pids: set[int]

    def run(self, setting: str) -> list[Candidate]:
        if (path := self._path(setting)).exists():  # the first release's choice, which its other seeds ran
            return self._read(path)
        timed = self._kept(offered(self.device, self.network, self.params), [])
        if self.device.kind == "cpu" and self.params.compile == "auto" and self._forecast_s(timed) > REPAYING_S:
            wanted = (STOCK, challenger(timed).label)
            compiled = offered(self.device, self.network, self.params.model_copy(update={"compile": "on"}))
            return self._kept([r.but(label=f"{r.label}, compiled") for r in compiled if r.label in wanted], timed)
        return timed

    @property
    def _batch_size(self) -> int:
        return min(self.params.batch_size, self.dataset.size("train"))

    def _forecast_s(self, timed: list[Candidate]) -> float:
        chosen = fastest(timed)
        step_ms = next(one.step_ms or 0 for one in timed if one.recipe == chosen)
        return self.params.epochs * epoch_in_steps(self.dataset, self._batch_size) * step_ms / 1e3

    def _kept(self, recipes: list[Recipe], earlier: list[Candidate]) -> list[Candidate]:
        """`earlier`, then `recipes`. Seeds that start together on a cluster wait for the first one's choice."""
        path = self._path(self._key(recipes))
        with locked(
            path.with_suffix(".lock"), _LOCK_WAIT_S, "Another process is still timing the candidates of `tuned`."
        ):
            timed = self._completed(path, recipes, earlier)
            if all(candidate.problem for candidate in timed):
                path.unlink()  # a list with no winner is not worth keeping
        fastest(timed)
        return timed

    def _completed(self, path: Path, recipes: list[Recipe], earlier: list[Candidate]) -> list[Candidate]:
        """Each is saved once timed, so a search that is cut short goes on. The last is saved after the race of all."""
        timed = self._read(path) if path.exists() else list(earlier)
        for recipe in recipes[len(timed) - len(earlier) :]:
            with _is_fatal(path.with_suffix(".trying")) as is_fatal:
                killed = Candidate(recipe=recipe, problem="the process was killed here twice")
                timed.append(killed if is_fatal else self._attempt(recipe))
            if recipe == recipes[-1]:
                with _is_fatal(path.with_suffix(".racing")) as is_fatal:
                    timed = timed if is_fatal else self._side_by_side(timed)
            write_json(path, [candidate.model_dump(mode="json") for candidate in timed])
            if timed[-1].problem and is_device_lost(self.device):
                raise RunError(
                    f"Trying the setting '{recipe.label}' left {self.device.name} unusable for this process. "
                    "Start again, in a new kernel; that setting is then passed over."
                )
            if recipe.graphs or recipe == recipes[-1] and recipe.compiler:
                self.device.forget_compiled()  # or its graphs' memory would stay reserved for the whole run
            gc.collect()
            self.device.release_memory()
        return timed

    def _attempt(self, recipe: Recipe) -> Candidate:
        try:
            return self._measure(recipe)
        except (InputError, RunError):
            raise
        except Exception as error:  # one setting that a back end lacks must not cost the others
            if compiler_fault(error) and recipe == offered(self.device, self.network, self.params)[0]:
                raise  # without a compiler this device would meet the others unarmed
            problem = "did not compile" if compiler_fault(error) else f"raised {type(error).__name__}"
            return Candidate(recipe=recipe, problem="out of memory" if self.device.is_out_of_memory(error) else problem)

    def _measure(self, recipe: Recipe) -> Candidate:
        if (found := self.parity(recipe)) and not found.passed:
            return Candidate(recipe=recipe, problem="failed parity")
        return self._time([recipe], _SECONDS_EACH)[0]

    def _side_by_side(self, timed: list[Candidate]) -> list[Candidate]:
        """A CPU's speed drifts within seconds, by more than its candidates differ. So they are timed side by side."""
        working = [one.recipe for one in timed if not one.problem]
        if self.device.kind != "cpu" or len(working) < 2:
            return timed
        try:
            found = iter(self._time(working, 2 * _SECONDS_EACH))
        except Exception as error:
            if self.device.is_out_of_memory(error):  # each fits alone, and has been timed so
                return timed
            raise
        return [one if one.problem else next(found) for one in timed]

    def _time(self, recipes: list[Recipe], seconds_each: float) -> list[Candidate]:
        device, dataset = self.device, self.dataset
        numbers = list(range(math.ceil(self._batch_size / self.cards)))
        images, labels = (torch.from_numpy(part).to(device.torch_device) for part in dataset.batch("train", numbers))
        queries = images[: math.ceil(len(images) / self.params.accumulate)]
        engines = [Engine(device, self.network, len(dataset.info.classes), self.params, recipe) for recipe in recipes]
        for engine in engines:
            engine.start_training()
        steps = in_turns(
            device, [partial(engine.step, images, labels) for engine in engines], seconds_each, self.own_pids
        )
        for engine in engines:
            engine.start_evaluating()
        inferences = in_turns(
            device, [partial(engine.predict, queries) for engine in engines], seconds_each, self.own_pids
        )
        signs = sorted({*steps.signs, *inferences.signs})
        return [
            Candidate(recipe=recipe, step_ms=step_ms, inference_ms=inference_ms, signs=signs)
            for recipe, step_ms, inference_ms in zip(recipes, steps.times_ms, inferences.times_ms, strict=True)
        ]

    def _key(self, recipes: list[Recipe]) -> str:
        params, info = self.params, self.dataset.info
        code = code_digest(params.model, params=params)
        machine = environment(self.device, code, {}, libraries=model_libraries(params, self.network))
        machine.versions.pop("segbench")
        return digest(
            machine.model_dump(mode="json", exclude={"commit"}),
            {name: value for name, value in params.pick(TrainingSettings).items() if name not in PACE_FREE_SETTINGS},
            [self._batch_size, self.cards, len(info.classes), info.crop_height, info.crop_width],
            [recipe.model_dump(mode="json", exclude_defaults=True) for recipe in recipes],
        )

    def _path(self, key: str) -> Path:
        return self.params.results_folder / candidates_file(self.device.name, key)

    @staticmethod
    def _read(path: Path) -> list[Candidate]:
        return [Candidate.model_validate(found) for found in read_json(path)]
