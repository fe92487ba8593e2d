"""Versioned result files. docs/formats.md describes them."""

from typing import TYPE_CHECKING

from segbench_lib._lazy import on_first_use
from segbench_lib.records._bundle import PARTS_TYPE, pack_bundle, shared_settings
from segbench_lib.records._folder import (
    Contents,
    candidates_file,
    checkpoints_id,
    checkpoints_id_of,
    device_slug,
    is_baseline,
    new_superseded,
    next_launch,
    read_folder,
    read_if_sound,
    read_record,
    read_result,
    record_files,
    run_name,
    screen_name,
    set_aside,
    utc_now,
    validate_record,
    write_record,
)
from segbench_lib.records._import import import_files
from segbench_lib.records._judging import (
    disturbed,
    gain,
    gain_over_default,
    is_shown,
    misses,
    pick_winner,
    typical_cost,
)
from segbench_lib.records._keys import (
    PACE_FREE_SETTINGS,
    Basis,
    KeyNotes,
    code_digest,
    editing_notes,
    read_notes,
    run_basis,
    run_key,
    same_method,
    scalar_settings,
    screen_key,
    start_notes,
    sweep_basis,
    sweep_key,
    tuning_basis,
    tuning_key,
)
from segbench_lib.records._method import (
    LEAST_QUERIES,
    MOST_QUERIES,
    RESIDENT_SHARE,
    STOCK,
    STUDY_CLASSES,
    TIMER_SLACK,
    WARM_UP_QUERIES,
)
from segbench_lib.records._own_model import Watched, imported_packages, model_files, watch_files
from segbench_lib.records._privacy import Scrubber, map_texts
from segbench_lib.records._published import PublishedRun
from segbench_lib.records._result import (
    CameraProbe,
    CameraTrial,
    Candidate,
    ClassInfo,
    DataInfo,
    Energy,
    Environment,
    Epoch,
    Failure,
    Identity,
    Kernel,
    Latency,
    Launch,
    Leakage,
    Load,
    Means,
    Measured,
    Memory,
    ModelInfo,
    Parity,
    PhaseMemory,
    Planning,
    PowerReading,
    Precision,
    Prediction,
    Recipe,
    Result,
    Scores,
    Spread,
    Stored,
    TestScores,
    TimedEpoch,
    Timing,
    fastest_stock,
)
from segbench_lib.records._steps import NOTEBOOKS, SCREEN, SWEEP, TRAIN, TUNE, Notebook
from segbench_lib.records._sweep import NEEDS_NEW_PROCESS, Part, Point, SweepRecord
from segbench_lib.records._tuning import (
    LEAST_GAIN,
    STRATEGIES,
    TARGET_RULE,
    Evaluation,
    Importance,
    Interaction,
    Purpose,
    Range,
    Round,
    Setting,
    Strategy,
    StudyHead,
    Trial,
    TrialFailed,
    TrialFile,
    TuningRecord,
    derived_target,
)

if TYPE_CHECKING:
    from segbench_lib.records._journal import ChoiceFirstStorage, add_record, add_trials, write_journal
else:
    __getattr__ = on_first_use(__name__, _journal="ChoiceFirstStorage add_record add_trials write_journal")

__all__ = ["Result", "read_result"]
