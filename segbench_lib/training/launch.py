"""A short launch: a run's speed without its training. It uses the run's own steps, so the figures compare."""

import math

from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError
from segbench_lib.interrupts import uninterrupted
from segbench_lib.params import Params
from segbench_lib.records import Launch, TimedEpoch, read_result, same_method
from segbench_lib.training.monitor import Readings
from segbench_lib.training.provenance import recorded_settings
from segbench_lib.training.saving import file_record
from segbench_lib.training.steps import Steps, name_of, speed_line
from segbench_lib.training.timing import Clock

EPOCHS = 3
EPOCH_S = 20.0  # a longer epoch is cut short


class ShortLaunch(Steps):
    """What a retiming and a screening share. Call `time_epochs` and `time_steps`; the other steps are optional."""

    _timed: tuple[TimedEpoch, ...] = ()

    def time_epochs(self, epochs: int = EPOCHS, most_s: float = EPOCH_S) -> list[TimedEpoch]:
        """Train for `epochs` epochs, or for as much of each as takes about `most_s`."""
        timed, self._timed = [], ()
        with self._working():
            trainer = self._ready()
            self._monitor.go_back_to(Readings())
            trainer.engine.rewind()
            clock = Clock(self._config.device)
            for epoch in range(epochs):
                steps = min(len(trainer.loop.epoch_batches(epoch)), math.ceil(most_s / trainer.step_s))
                with self._monitor.power(), self._console.bar(f"timing {epoch + 1}/{epochs}", steps) as bar:
                    timed.append(trainer.train(clock, epoch, steps, bar.update)[0])
                self._console.say(f"timing {epoch + 1}/{epochs}: {speed_line(timed[-1])}")
            self._found.parts_s["time_epochs"] = clock.spent()
            self._timed = tuple(timed)
        return timed

    def _require_timings(self) -> None:
        if not self._timed:
            raise InputError("Call run.time_epochs() first.")
        self._require_probe()


class Retiming(ShortLaunch):
    """Times a finished run again, for the `number`th time. Its record stays as it is."""

    def __init__(self, device: Device, dataset: Dataset, params: Params, recipe: str, seed: int, number: int):
        if type(number) is not int or number < 1:
            raise InputError(f"retime cannot be {number!r}. Give 0 to train, or 1, 2 and so on to time a run again.")
        path = params.results_folder / f"results_{name_of(device, params, recipe, seed)}.json"
        if not path.exists():
            raise InputError(f"There is no {path} to time again. Train it first, with retime = 0.")
        self._original, self._number = read_result(path), number
        settings = recorded_settings(params)
        differing = [key for key, value in settings.items() if self._original.params.get(key, value) != value]
        if self._original.data.fingerprint != dataset.info.fingerprint:
            differing.append("the data")
        if self._original.environment.hardware != device.hardware:
            differing.append("the hardware")
        if differing:
            raise InputError(f"{path} differs in {', '.join(differing)}, so this would not time the same run.")
        super().__init__(device, dataset, params, recipe, seed, self._original.recipe)
        if same_method(self._original.environment.code) != self._code:
            raise InputError(
                f"{path} was made with other code for its model or steps, so this would not time that run."
            )

    def save(self) -> Launch:
        with self._working(), uninterrupted():
            self._require_timings()
            self._close()
            launch = Launch(**self._measured(self._timed), purpose="retiming")
            launch.run.key = self._original.run.key
            if self._config.group.is_rank_zero:
                path = self._config.params.results_folder / f"retimed_{self.name}_{self._number}.json"
                file_record(path, launch, self._console.say)
        return launch
