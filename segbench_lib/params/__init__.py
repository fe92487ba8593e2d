"""Typed settings, read from a profile and checked before any work starts."""

from segbench_lib.params.derived import check_tuning, grid_points, swept_batch_sizes, swept_crops, trial_epochs
from segbench_lib.params.hardware import CARD_SLICE, HardwareTable, Price, read_hardware
from segbench_lib.params.notebook import from_notebook
from segbench_lib.params.profiles import IMPORTED_TABLE, explain, load, restore_environments
from segbench_lib.params.saved import load_saved, save_settings, saved_settings, settings_file, withhold_environments
from segbench_lib.params.schema import DataSettings, MeasuringSettings, Params, TrainingSettings
from segbench_lib.params.sections import CameraSettings, PythonEnvironment, SlurmJob
from segbench_lib.params.tune import Tune
from segbench_lib.params.types import HUB, HUB_NAME, MachineName
from segbench_lib.params.yaml_text import MAX_FILE_BYTES, parse_pairs, parse_yaml, read_yaml

__all__ = ["Params", "from_notebook", "load"]
