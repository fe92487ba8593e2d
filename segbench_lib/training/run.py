"""One benchmark run: training to the last epoch and the test, on top of the shared steps, ending in a record."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError
from segbench_lib.files import from_project, locked
from segbench_lib.interrupts import uninterrupted
from segbench_lib.params import Params
from segbench_lib.records import Epoch, Prediction, Result, TestScores
from segbench_lib.training.checkpoint import Checkpoints, Progress
from segbench_lib.training.console import GrowingFigure
from segbench_lib.training.gallery import gallery
from segbench_lib.training.loop import epoch_in_steps
from segbench_lib.training.saving import file_record, name_beside_others
from segbench_lib.training.steps import Steps, speed_line
from segbench_lib.training.timing import Clock, added
from segbench_lib.training.trainer import Trainer
from segbench_lib.units import duration, plural

_TRAINING_PARTS = ("data_wait", "steps", "validation", "checkpoints")
_LOCK_WAIT_S = 30  # for a kernel that outlives its killed parent by a few seconds


class Run(Steps):
    """Call `fit`, `test`, `time_steps` and `save` in that order; the other steps are optional.

    Any of them may be interrupted, and called again.
    """

    def __init__(self, device: Device, dataset: Dataset, params: Params, recipe: str, seed: int):
        super().__init__(device, dataset, params, recipe, seed)
        if self.recipe.compiler:
            device.empty_compile_cache()  # or the warm-up would depend on what ran before
        folder = params.results_folder / "checkpoints" / f"{self.name}-{self._setting}"
        self._checkpoints = Checkpoints(folder, in_background=device.kind != "cpu")
        self._test: tuple[TestScores, float] | None = None
        self._predictions: list[Prediction] = []
        group = self._config.group
        with self._locked():
            state = group.gather(self._checkpoints.latest() if group.is_rank_zero else None)[0]
        self._progress = Progress.from_checkpoint(state).resumed() if state else Progress()
        for name in self._checkpoints.damaged:
            self._found.notes[name] = f"Passed over the damaged checkpoint {name}."

    @property
    def history(self) -> list[Epoch]:
        return list(self._progress.history)

    def fit(self, draw: Callable[[Sequence[Epoch]], object] | None = None) -> list[Epoch]:
        """Train to the last epoch, from the last finished one. Every epoch ends in a checkpoint.

        In a notebook, what `draw` makes of the epochs so far is shown, and grows with them.
        """
        figure = GrowingFigure(draw)
        with self._working(), self._locked():
            while len(self.history) < self._config.params.epochs:
                self._train_epoch(self._ready())
                with self._monitor.aside():
                    figure.update(self.history)
            clock = Clock(self._config.device)
            with clock.part("checkpoints"):
                self._checkpoints.wait()
            self._progress = self._progress.charged(clock.spent())
        figure.finish(self.history)
        return self.history

    def test(self) -> TestScores:
        """Score the weights of the best validation mIoU on the test split."""
        if len(self.history) < self._config.params.epochs:
            raise InputError(
                f"Call run.fit() first: {len(self.history)} of {self._config.params.epochs} epochs are done."
            )
        self.warm_up()
        with self._step("test", "test") as clock:
            trainer = self._ready()
            trainer.engine.load_weights(self._progress.best["model"])
            self._test = trainer.test(clock, self._progress.best["epoch"])
        self._predictions = (
            self._probe("gallery", lambda *_: gallery(trainer.loop, self._config.dataset), together=True) or []
        )
        return self._test[0]

    def save(self) -> Result:
        """Write the record, last and atomically. One of other settings stays beside it; a repeat is set aside."""
        if not self._test:
            raise InputError("Call run.test() first.")
        self._require_probe()
        folder = self._config.params.results_folder
        with self._working(), self._locked(), uninterrupted():
            result = Result(
                **self._measured(self.history, self._test[1], self._progress.resumed_at),
                test=self._test[0],
                predictions=self._predictions,
                kernels=self._found.kernels,
                weights=(self._checkpoints.folder / "best.pt").relative_to(folder).as_posix(),
            )
            if self._config.group.is_rank_zero:
                # What `load_trained` needs. A builder wants paths, which the record's `model_args` do not hold.
                rest = self._config.params.model_dump(include={"model_args", "image_bands", "image_range"})
                rest |= {"frame_height": self._config.dataset.frame_height, "model_source": self._model_source}
                rest["test_loss"] = result.test.loss  # tells them from a repeat's, which come to lie in this folder
                path = self._checkpoints.save_best(self._progress.best | rest | {"params": result.params})
                self._console.say(f"saved {from_project(path)}")
                result.run.name = name_beside_others(folder, result, self._console.say)
                file_record(folder / f"results_{result.run.name}.json", result, self._console.say)
                self._checkpoints.drop_epochs()
            self._close()
        return result

    def _train_epoch(self, trainer: Trainer) -> None:
        epoch, epochs = len(self.history), self._config.params.epochs
        clock, steps = Clock(self._config.device), len(trainer.loop.epoch_batches(epoch))
        with self._monitor.power():
            with self._console.bar(f"epoch {epoch + 1}/{epochs}", steps) as bar:
                timed, trained = trainer.train(clock, epoch, on_step=bar.update)
            validated = trainer.validate(clock, epoch)
        so_far_s = added(self._progress.parts_s, clock.parts_s)
        found = Epoch(
            **timed.model_dump(),
            train=trained,
            val=validated,
            learning_rate=trainer.loop.schedule.rate(epoch, steps - 1, steps),
            val_s=clock.parts_s["validation"],
            elapsed_s=sum(so_far_s.get(name, 0) for name in _TRAINING_PARTS),
        )
        trainer.loop.schedule.end_epoch(validated.loss)
        with uninterrupted(), self._monitor.aside():
            with clock.part("checkpoints"):
                progress = self._progress.after(found, trainer.engine.state(), self._monitor.seen)
                if self._config.group.is_rank_zero:
                    parts_s = added(self._parts_s(), clock.spent())
                    self._checkpoints.save(found.epoch, replace(progress, parts_s=parts_s).to_checkpoint())
            self._progress = progress.charged(clock.spent())
        self._console.say(
            f"epoch {found.epoch}/{epochs}: loss {trained.loss:.3f}, validation loss {validated.loss:.3f}, "
            f"mIoU {validated.mean_iou:.3f}, {speed_line(found)}"
        )

    def _take_up(self, trainer: Trainer) -> None:
        config, done = self._config, len(self.history)
        left = config.params.epochs - done
        if done:
            self._progress.restore(trainer.loop)
        # Only the first card's readings are saved, so the others take its earlier energy as their own.
        self._monitor.go_back_to(self._progress.watched)
        if done and left:
            self._progress = self._progress.resumed()
            self._console.say(f"resuming after epoch {done}")
        if left:
            steps = epoch_in_steps(config.dataset, config.batch_size)
            self._console.say(f"estimate: about {duration(trainer.step_s * steps * left)} for {plural(left, 'epoch')}")

    def _training_parts_s(self) -> Mapping[str, float]:
        return self._progress.parts_s

    def _locked(self) -> AbstractContextManager[None]:
        """Held only while the checkpoints are in use, so that an idle notebook blocks nobody."""
        if not self._config.group.is_rank_zero:
            return nullcontext()
        return locked(
            self._checkpoints.folder / ".lock", _LOCK_WAIT_S, f"Another process is already running {self.name}."
        )
