"""The run folder: a versioned JSON header, an append-only journal and `.keras` models."""

# ruff: noqa: F401

from tpu_magic.storage.ranking import Ranking
from tpu_magic.storage.records import (
    FORMAT,
    Confirmation,
    Constraint,
    EvaluationRecord,
    FilesUsed,
    Header,
    MutatedGlobals,
    Place,
    Purpose,
    Result,
    Sample,
    Session,
    TrialEnd,
    TrialStart,
)
from tpu_magic.storage.run_folder import (
    RunWriter,
    StoredRun,
    create_run,
    disk_error,
    experiment_folder,
    find_run,
    read_header,
    read_run,
    runs_of,
    writing,
)
from tpu_magic.storage.trials import TrialRecord
