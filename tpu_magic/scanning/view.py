"""A run in the explorer's terms, and what a running scan says of itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tpu_magic.advice import advise, condensed
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import counted, inform, notify
from tpu_magic.explorer import Advice, Explorer, Finalists, Heading, Row
from tpu_magic.search.confirmation import caveat_of, failures_of, ranking_of, summary_of
from tpu_magic.search.space import Dimension, GrowingSpace, as_distribution, branches_of
from tpu_magic.storage import EvaluationRecord, Ranking, RunWriter, Session, StoredRun, TrialRecord
from tpu_magic.storage.values import encode

_MOST_LISTED = 10_000  # The explorer knows only the drawn values of a longer list.
_IN_HEADING = {"device", "direction", "planned", "remarks", "stopped_by"}  # Of a session's fields.


class SessionView:
    """Keeps the session in the journal and the explorer's heading in step."""

    def __init__(
        self, writer: RunWriter, session: Session, rows: dict[int, int], reused: list[TrialRecord]
    ) -> None:
        self.session, self.rows = session, rows  # Each trial's row, by its number.
        self.writer, self._run, self._is_live = writer, writer.run, False
        heading = replace(heading_of(writer.run, session), reused=len(reused))
        self.explorer = Explorer(heading, map(self._row_of, reused))

    @contextmanager
    def showing(self, *, live: bool) -> Iterator[None]:
        """The block in which the scan runs. However it ends, the explorer says so."""
        self._is_live = live
        try:
            self.explorer.replace_earlier()
            if live:
                self.explorer.show()
            yield
        except KeyboardInterrupt:
            self.explorer.update_heading(interrupted=True)
            inform(
                f"Interrupted, with {counted(len(self._run.shown_trials()), 'finished trial')} "
                "kept. Run the cell again to go on, or open them with "
                f"`import tpu_magic; tpu_magic.load({str(self._run.path)!r})`."
            )
            raise
        except Exception as error:  # Stored, or the run would read as killed or as still going.
            if (unrun := self.session.planned - len(self._run.shown_trials())) > 0:
                shortfall = f"with {counted(unrun, 'trial')} not run"
                sentence = f"An error ({type(error).__name__}) stopped the scan, {shortfall}."
                with suppress(TpuMagicError):  # The disk may be what failed.
                    self.update(remarks=[*self.session.remarks, sentence], stopped_by="error")
            raise
        finally:
            self.explorer.update_heading(phase="")
            self.explorer.finish()

    def show_trial(self, trial: TrialRecord) -> None:
        self.explorer.trial_finished(self._row_of(trial))

    def update(self, **changes: Any) -> None:
        """Change fields of the session, and those that the heading shares, and store it."""
        if any(getattr(self.session, name) != value for name, value in changes.items()):
            self.session = replace(self.session, **changes)
            self.explorer.update_heading(**{n: changes[n] for n in changes.keys() & _IN_HEADING})
        if self.session is not self._run.session:
            self.writer.add(self.session)

    def follow(self, space: GrowingSpace) -> None:
        """Take in the parameters that have appeared as the trials ran."""
        if self.session.params is not space.given:
            self.session = replace(
                self.session,
                params=space.given,
                distributions=space.distributions(),
                grid_size=space.size,
            )
            self.explorer.update_heading(space=_shown_space(self.session), grid_size=space.size)

    def remark(self, sentence: str, **changes: Any) -> None:
        """Add it to the summary, which `load` shows too."""
        self.update(remarks=[*self.session.remarks, sentence], **changes)
        self.say_unless_shown(sentence)

    def say_unless_shown(self, sentence: str) -> None:
        """Print a sentence of the summary, unless the explorer shows it anyway."""
        if not self._is_live:
            inform(sentence)

    def final_explorer(self) -> Explorer:
        """A new one, if a row was kept free for a trial that never came."""
        trials = self._run.shown_trials()
        if all(self.rows[trial.number] < len(trials) for trial in trials):
            return self.explorer
        explorer = explorer_of(self._run, self.session, trials)
        self.explorer.give_way_to(explorer)
        return explorer

    def _row_of(self, trial: TrialRecord) -> Row:
        return replace(trial, number=self.rows[trial.number])


def heading_of(run: StoredRun, session: Session) -> Heading:
    return Heading(
        name=run.header.experiment_name,
        backend=session.backend,
        metric=session.metric,
        constraints=session.parsed_constraints(),
        grid_size=session.grid_size,
        path=str(run.path),
        source=run.header.source,
        space=_shown_space(session),
        **{name: getattr(session, name) for name in _IN_HEADING},
    )


def explorer_of(run: StoredRun, session: Session, trials: Sequence[TrialRecord]) -> Explorer:
    """The explorer of a stored run. `trials` are in the order of their rows."""
    rows = [replace(trial, number=row) for row, trial in enumerate(trials)]
    explorer = Explorer(heading_of(run, session), rows)
    conclude(explorer, run, session, trials)
    explorer.finish()
    return explorer


def conclude(
    explorer: Explorer, run: StoredRun, session: Session, trials: Sequence[TrialRecord]
) -> None:
    """Add the confirmation and the advice. `trials` are in the order of their rows."""
    ranking = ranking_of(run)
    rows = {trial.number: row for row, trial in enumerate(trials)}
    remarks = [caveat_of(run, ranking)]
    if run.has_any("refit") and (winners := ranking.contenders(trials)):
        remarks.append(_of_the_refit(run.refit_of(winners[0]), run, rows))
    if any(remarks):
        explorer.update_heading(remarks=[*session.remarks, *filter(None, remarks)])
    finalists = None
    if table := ranking.confirmation:
        by_row = replace(table, numbers=[rows[number] for number in table.numbers])
        failures = {rows[number]: record for number, record in failures_of(run, ranking).items()}
        finalists = Finalists(**vars(by_row), summary=summary_of(table, rows), failures=failures)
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


def _of_the_refit(refit: EvaluationRecord | None, run: StoredRun, rows: Mapping[int, int]) -> str:
    if refit is None:
        return "The winner has changed since the refit. Pass `refit=True` to refit the new one."
    if run.keeps_model(refit):
        is_partial = run.session and run.session.details.get("x_val_is_stream")
        data = "`x` alone, as `x_val` is a stream" if is_partial else "all rows"
        return f"`best_model()` is the winner trained again on {data}. It has no score of its own."
    return (
        f"The refit gave no model, so `best_model()` refuses. `load_model({rows[refit.number]})` "
        f"gives the search's model. {refit.error or ''}"
    ).strip()


def _shown_space(session: Session) -> list[dict[str, Sequence[Any] | Interval]]:
    branches = branches_of(session)
    return [{name: _shown_values(given) for name, given in each.items()} for each in branches]


def _shown_values(given: Any) -> Sequence[Any] | Interval:
    values = dimension.values if (dimension := Dimension.of(given)) else []
    if isinstance(values, Interval):
        return values
    return [] if values[_MOST_LISTED:] else list(values)
