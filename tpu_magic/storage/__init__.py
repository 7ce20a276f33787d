"""The run folder: a versioned JSON header, an append-only journal and `.keras` models."""

# ruff: noqa: F401

from tpu_magic.storage.constraints import Constraint
from tpu_magic.storage.experiment import create_run, experiment_folder, find_run, runs_of
from tpu_magic.storage.ranking import Ranking
from tpu_magic.storage.records import (
    FORMAT,
    Confirmation,
    EvaluationRecord,
    FilesUsed,
    Header,
    ModelsRemoved,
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
    disk_error,
    read_header,
    read_run,
    writing,
)
from tpu_magic.storage.trials import TrialRecord
