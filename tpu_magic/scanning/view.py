"""A run's records in the explorer's terms."""

from tpu_magic.explorer import Heading, Row
from tpu_magic.storage import Session, StoredRun, TrialRecord


def heading_of(run: StoredRun, session: Session) -> Heading:
    return Heading(
        name=run.header.experiment_name,
        device=session.device,
        backend=session.backend,
        metric=session.metric,
        direction=session.direction,
        planned=session.planned,
        grid_size=session.grid_size,
        path=str(run.path),
    )


def row_of(position: int, trial: TrialRecord) -> Row:
    """`position` is the trial's row in `ScanResult.data`."""
    return Row(
        number=position,
        params=trial.params,
        keys=trial.keys,
        metrics=trial.metrics,
        history=trial.history,
        status=trial.status,
        error=trial.error,
        traceback=trial.traceback,
        duration=trial.duration,
        compile_seconds=trial.compile_seconds,
        train_seconds=trial.train_seconds,
        notices=trial.notices,
        ordinary_reason=trial.ordinary_reason,
    )
