"""A run in the explorer's terms, and what a running scan says of itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpu_magic import explorer as shown
from tpu_magic.advice import Advice, advise
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import inform
from tpu_magic.explorer import Explorer, Finalists, Finding, Heading, Row
from tpu_magic.search.confirmation import caveat_of, ranking_of, summary_of
from tpu_magic.search.dimensions import Dimension, without_optuna
from tpu_magic.search.space import branches_of
from tpu_magic.storage import Confirmation, Ranking, RunWriter, Session, StoredRun, TrialRecord

_MOST_LISTED = 10_000  # Of a longer list, the explorer knows only the values that were drawn.


class Status:
    """Keeps the session in the journal and the explorer's heading in step."""

    def __init__(
        self,
        writer: RunWriter,
        session: Session,
        reused: list[Row],
        *,
        deadline: float | None,
        is_open_ended: bool,
        is_shown: bool,
    ) -> None:
        self.session = session
        self._writer, self._is_shown = writer, is_shown
        heading = replace(heading_of(writer.run, session), reused=len(reused), deadline=deadline)
        self.explorer = Explorer(
            replace(heading, planned=None) if is_open_ended else heading, reused
        )

    def show(self) -> None:
        if self._is_shown:
            self.explorer.show()

    def update(self, **changes: Any) -> None:
        """Change fields that the session and the heading share, and store the session."""
        if any(getattr(self.session, name) != value for name, value in changes.items()):
            self.session = replace(self.session, **changes)
            self.explorer.update_heading(**changes)
        if self.session is not self._writer.run.session:
            self._writer.add(self.session)

    def add_detail(self, name: str, value: Any) -> None:
        if self.session.details.get(name) != value:
            self.session = replace(self.session, details=self.session.details | {name: value})
            self.update()

    def remark(self, sentence: str) -> None:
        """Add it to the summary, which `load` shows too."""
        self.update(remarks=[*self.session.remarks, sentence])
        self.say_unless_shown(sentence)

    def say_unless_shown(self, sentence: str) -> None:
        """For what the explorer shows anyway, as nothing is said twice."""
        if not self._is_shown:
            inform(sentence)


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
            {name: _shown_values(values) for name, values in branch.items()}
            for branch in branches_of(session)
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
    ranking = ranking_of(run)
    if caveat := caveat_of(run, ranking):
        explorer.update_heading(remarks=[*session.remarks, caveat])
    advice = advice_of(session, trials, ranking)
    findings = [Finding(each.kind, each.parameter, each.message) for each in advice.findings]
    explorer.conclude(
        _finalists(ranking.confirmation, trials) if ranking.confirmation else None,
        shown.Advice(findings, _with_intervals(advice.next_params)),
    )


def advice_of(session: Session, trials: Sequence[TrialRecord], ranking: Ranking) -> Advice:
    params = session.branches or session.params
    is_confirmed = ranking.confirmation is not None
    return advise(trials, params, session.metric, session.direction, is_confirmed)


def _finalists(table: Confirmation, trials: Sequence[TrialRecord]) -> Finalists:
    rows = {trial.number: position for position, trial in enumerate(trials)}
    by_row = replace(table, numbers=[rows[number] for number in table.numbers])
    return Finalists(**vars(by_row), summary=summary_of(table, rows))


def _with_intervals(params: Any) -> Any:
    if not isinstance(params, Mapping):
        return [_with_intervals(branch) for branch in params]
    return {name: without_optuna(values) for name, values in params.items()}


def _shown_values(given: Any) -> Sequence[Any] | Interval:
    values = dimension.values if (dimension := Dimension.of(given)) else []
    if isinstance(values, Interval):
        return values
    return [] if values[_MOST_LISTED:] else list(values)
