"""A run's records in the explorer's terms."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tpu_magic import explorer as shown
from tpu_magic.advice import Advice, advise
from tpu_magic.advice.axes import revived
from tpu_magic.explorer import Explorer, Finalists, Finding, Heading, Range, Row
from tpu_magic.search.confirmation import summary_of
from tpu_magic.search.talos_adapter import expand_range
from tpu_magic.storage import Session, StoredRun, TrialRecord

_MOST_LISTED = 10_000  # Of a longer list, the explorer knows only the values that were drawn.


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
        remarks=session.remarks,
        source=run.header.source,
        space=[
            {name: _dimension(values) for name, values in branch.items()}
            for branch in session.branches or [session.params]
        ],
    )


def row_of(position: int, trial: TrialRecord, run: StoredRun) -> Row:
    """`position` is the trial's row in `ScanResult.data`, and `run` holds its folds."""
    return Row(
        number=position,
        params=trial.params,
        keys=trial.keys,
        spread=trial.spread,
        folds=run.evaluations_of(trial) if trial.evaluations else (),
        **trial.result_fields(),
    )


def explorer_of(run: StoredRun, session: Session, trials: Sequence[TrialRecord]) -> Explorer:
    """The explorer of a stored run. `trials` are in the order of their rows."""
    rows = [row_of(position, trial, run) for position, trial in enumerate(trials)]
    explorer = Explorer(heading_of(run, session), rows)
    conclude(explorer, run, session, trials)
    explorer.finish()
    return explorer


def conclude(
    explorer: Explorer, run: StoredRun, session: Session, trials: Sequence[TrialRecord]
) -> None:
    """Add the confirmation and the advice. `trials` are in the order of their rows."""
    advice = advice_of(run, session, trials)
    findings = [Finding(each.kind, each.parameter, each.message) for each in advice.findings]
    explorer.conclude(
        _finalists(run, trials), shown.Advice(findings, _with_ranges(advice.next_params))
    )


def advice_of(run: StoredRun, session: Session, trials: Sequence[TrialRecord]) -> Advice:
    params = session.branches or session.params
    return advise(trials, params, session.metric, session.direction, run.confirmation is not None)


def _finalists(run: StoredRun, trials: Sequence[TrialRecord]) -> Finalists | None:
    if (table := run.confirmation) is None:
        return None
    rows = {trial.number: position for position, trial in enumerate(trials)}
    by_row = replace(table, numbers=[rows[number] for number in table.numbers])
    return Finalists(**vars(by_row), summary=summary_of(table, rows))


def _with_ranges(params: Any) -> Any:
    if not isinstance(params, Mapping):
        return [_with_ranges(branch) for branch in params]
    return {name: _without_optuna(values) for name, values in params.items()}


def _without_optuna(values: Any) -> Any:
    distributions = sys.modules.get("optuna.distributions")
    if distributions is None or not isinstance(values, distributions.BaseDistribution):
        return values
    if hasattr(values, "choices"):
        return list(values.choices)
    return Range(values.low, values.high, values.log, values.step)


def _dimension(given: Any) -> Sequence[Any] | Range:
    values = _without_optuna(revived(given))
    if isinstance(values, Range):
        return values
    if isinstance(values, tuple):
        values = expand_range(values)
    is_listed = isinstance(values, list | range | np.ndarray) and not len(values[_MOST_LISTED:])
    return list(values) if is_listed else []
