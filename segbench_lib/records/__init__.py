"""Versioned result files. docs/formats.md describes them."""

from segbench_lib.records import trials as _judging
from segbench_lib.records.cache import (
    PACE_FREE_SETTINGS,
    CacheKey,
    KeyNotes,
    code_digest,
    editing_notes,
    read_notes,
    run_cache_key,
    run_key,
    same_method,
    scalar_settings,
    screen_key,
    sweep_cache_key,
    sweep_key,
    tuning_cache_key,
    tuning_key,
)
from segbench_lib.records.importing import import_files
from segbench_lib.records.method import (
    LEAST_QUERIES,
    MOST_QUERIES,
    RESIDENT_SHARE,
    STOCK,
    STUDY_CLASSES,
    TIMER_SLACK,
    WARM_UP_QUERIES,
)
from segbench_lib.records.model_code import OpenedFiles, imported_packages, model_files, watch_files
from segbench_lib.records.notebooks import NOTEBOOKS, PARTS_TYPE, PREPARE, REPORT, SCREEN, SWEEP, TRAIN, TUNE, Notebook
from segbench_lib.records.published import PublishedRun
from segbench_lib.records.redact import Scrubber, map_texts
from segbench_lib.records.schema import (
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
from segbench_lib.records.share import pack_bundle, shared_settings
from segbench_lib.records.store import (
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
from segbench_lib.records.sweep import Part, Point, SweepRecord
from segbench_lib.records.trials import (
    can_win,
    disturbed,
    gain,
    gain_over_default,
    is_shown,
    misses,
    pick_winner,
    typical_cost,
)
from segbench_lib.records.tuning import (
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

__all__ = ["Result", "read_result"]
