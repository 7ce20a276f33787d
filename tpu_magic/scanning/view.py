"""A run in the explorer's terms, and what a running scan says of itself."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tpu_magic.advice import advise, condensed
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import inform, notify
from tpu_magic.common.words import counted
from tpu_magic.explorer import Advice, Explorer, Finalists, Heading, Row
from tpu_magic.search.confirmation import caveat_of, failures_of, ranking_of, summary_of
from tpu_magic.search.dimensions import Dimension, as_distribution
from tpu_magic.search.space import branches_of
from tpu_magic.storage import Ranking, RunWriter, Session, StoredRun, TrialRecord
from tpu_magic.storage.values import encode

_MOST_LISTED = 10_000  # The explorer knows only the drawn values of a longer list.


class SessionView:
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
        self.explorer.replace_earlier()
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

    def remark(self, sentence: str, **changes: Any) -> None:
        """Add it to the summary, which `load` shows too."""
        self.update(remarks=[*self.session.remarks, sentence], **changes)
        self.say_unless_shown(sentence)

    def note_error(self, error: Exception) -> None:
        """Store that an error ended the scan, or it would read as killed or as still going."""
        if (unrun := self.session.planned - len(self._writer.run.shown_trials())) > 0:
            shortfall = f"with {counted(unrun, 'trial')} not run"
            sentence = f"An error ({type(error).__name__}) stopped the scan, {shortfall}."
            with suppress(TpuMagicError):  # The disk may be what failed.
                self.update(remarks=[*self.session.remarks, sentence], stopped_by="error")

    def say_unless_shown(self, sentence: str) -> None:
        """Print a sentence of the summary, unless the explorer shows it anyway."""
        if not self._is_shown:
            inform(sentence)


def heading_of(run: StoredRun, session: Session) -> Heading:
    return Heading(
        name=run.header.experiment_name,
        device=session.device,
        backend=session.backend,
        metric=session.metric,
        direction=session.direction,
        constraints=session.parsed_constraints(),
        planned=session.planned,
        grid_size=session.grid_size,
        path=str(run.path),
        remarks=session.remarks,
        stopped_by=session.stopped_by,
        source=run.header.source,
        space=[
            {name: _shown_values(values) for name, values in branch.items()}
            for branch in branches_of(session)
        ],
    )


def row_of(position: int, trial: TrialRecord) -> Row:
    return replace(trial, number=position)


def explorer_of(run: StoredRun, session: Session, trials: Sequence[TrialRecord]) -> Explorer:
    """The explorer of a stored run. `trials` are in the order of their rows."""
    rows = [row_of(position, trial) for position, trial in enumerate(trials)]
    explorer = Explorer(heading_of(run, session), rows)
    conclude(explorer, run, session, trials)
    explorer.finish()
    return explorer


def conclude(
    explorer: Explorer, run: StoredRun, session: Session, trials: Sequence[TrialRecord]
) -> None:
    """Add the confirmation and the advice. `trials` are in the order of their rows."""
    ranking = ranking_of(run)
    if remarks := list(
        filter(None, [caveat_of(run, ranking), _of_the_refit(run, ranking, trials)])
    ):
        explorer.update_heading(remarks=[*session.remarks, *remarks])
    finalists = _finalists(run, ranking, trials)
    explorer.conclude(finalists, condensed(advice_of(session, trials, ranking)))


def advice_of(session: Session, trials: Sequence[TrialRecord], ranking: Ranking) -> Advice:
    branches = branches_of(session)
    params = branches if session.branches else branches[0]
    try:
        return advise(trials, params, ranking)
    except Exception as error:  # It reads the user's own values, and no result depends on it.
        notify(
            f"There is no advice, as working it out raised {type(error).__name__}: "
            f"{error!s:.200}. The trials are unaffected, and `next_params` repeats `params`."
        )
        return Advice([], params)


def with_distributions(params: Any, session: Session) -> Any:
    """The advice's `params`, with Optuna's own objects where the session had them."""
    if not isinstance(params, Mapping):
        return [with_distributions(branch, session) for branch in params]
    choices = [
        (name, encode(values))
        for given, plain in zip(
            session.branches or [session.params], branches_of(session), strict=True
        )
        for name, values in plain.items()
        if values is not given[name]
    ]
    revived = dict(params)
    with suppress(ImportError):  # A run can be opened without Optuna.
        for name, values in params.items():
            if isinstance(values, Interval) or (name, encode(values)) in choices:
                revived[name] = as_distribution(values)
    return revived


def _of_the_refit(run: StoredRun, ranking: Ranking, trials: Sequence[TrialRecord]) -> str | None:
    winner = next(iter(ranking.contenders(trials)), None)
    if winner is None or not run.has_any("refit"):
        return None
    if (refit := run.refit_of(winner)) is None:
        return "The winner has changed since the refit. Pass `refit=True` to refit the new one."
    if run.keeps_model(refit):
        is_partial = run.session and run.session.details.get("x_val_is_stream")
        rows = "`x` alone, as `x_val` is a stream" if is_partial else "all rows"
        return f"`best_model()` is the winner trained again on {rows}. It has no score of its own."
    row = [trial.number for trial in trials].index(winner.number)
    return (
        f"The refit gave no model, so `best_model()` refuses. `load_model({row})` gives the "
        f"search's model. {refit.error or ''}"
    ).strip()


def _finalists(run: StoredRun, ranking: Ranking, trials: Sequence[TrialRecord]) -> Finalists | None:
    if (table := ranking.confirmation) is None:
        return None
    rows = {trial.number: position for position, trial in enumerate(trials)}
    by_row = replace(table, numbers=[rows[number] for number in table.numbers])
    failures = {rows[number]: record for number, record in failures_of(run, ranking).items()}
    return Finalists(**vars(by_row), summary=summary_of(table, rows), failures=failures)


def _shown_values(given: Any) -> Sequence[Any] | Interval:
    values = dimension.values if (dimension := Dimension.of(given)) else []
    if isinstance(values, Interval):
        return values
    return [] if values[_MOST_LISTED:] else list(values)
