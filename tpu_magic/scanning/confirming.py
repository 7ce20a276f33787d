"""Running the best trials again, on seeds and splits that did not select them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tpu_magic.common.notices import notify, say_again
from tpu_magic.common.words import counted
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.runner import EpochEnded, Event, Outcome
from tpu_magic.scanning.dispatch import Dispatcher, Job
from tpu_magic.scanning.status import Status
from tpu_magic.scanning.stopping import TimeBudget
from tpu_magic.search.confirmation import compare
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.search.objective import Objective
from tpu_magic.search.space import Point
from tpu_magic.storage import Confirmation, EvaluationRecord, RunWriter, TrialRecord

_FEWEST_ROUNDS = 2  # One score has no spread.


class Confirmer:
    """A round runs every finalist on one split with one seed. The clock may end it between two."""

    def __init__(
        self,
        writer: RunWriter,
        status: Status,
        finalists: Mapping[int, TrialRecord],
        objective: Objective,
        splits: Splits,
        *,
        retry: bool,
    ) -> None:
        """`finalists` are by their rows."""
        self._writer, self._status, self._objective = writer, status, objective
        self._finalists = finalists
        self._splits: Sequence[int] = splits.fresh or [0] * CONFIRMING_EVALUATIONS
        self._folds = max(1, len(splits.folds))
        self._scores: dict[int, dict[int, float]] = {t.number: {} for t in finalists.values()}
        for number, scores in self._scores.items():
            for round_ in range(len(self._splits)):
                stored = writer.run.evaluations.get((number, True, *self._place(round_)))
                if stored and not (retry and stored.status == "failed"):
                    scores[round_] = self._score(stored)

    def run(self, dispatcher: Dispatcher, budget: TimeBudget) -> Confirmation | None:
        jobs = self._jobs(dispatcher, budget)
        try:
            dispatcher.run(lambda: next(jobs, None), self._status.explorer.batch)
        finally:
            self._status.explorer.update_heading(activity="")
        # A finalist's rounds count up to its first failure, and the others' as far as all got.
        prefixes = {number: _prefix(scores) for number, scores in self._scores.items()}
        sound = {number: each for number, each in prefixes.items() if not _has_failed(each)}
        rounds = min(map(len, sound.values()), default=len(self._splits))
        if rounds < _FEWEST_ROUNDS:
            notify(
                "The `time_limit` left no time for `confirm`, so the winner is the search's own. "
                "Run the cell again to confirm it."
            )
            return None
        if rounds < len(self._splits):
            self._status.remark(
                f"The `time_limit` ended the confirmation after {counted(rounds, 'evaluation')} "
                f"of each finalist, out of {len(self._splits)}."
            )
        scores = prefixes | {number: each[:rounds] for number, each in sound.items()}
        return compare(self._objective.metric, self._objective.direction, scores)

    def _jobs(self, dispatcher: Dispatcher, budget: TimeBudget) -> Iterator[Job | None]:
        """None while those in flight would take all the time that is left."""
        for round_, split in enumerate(self._splits):
            while not budget.has_room(dispatcher, len(self._finalists), searching=False):
                yield None
            if budget.has_passed():
                return
            for row, trial in self._finalists.items():
                scores = self._scores[trial.number]
                if round_ not in scores and not _has_failed(_prefix(scores)):
                    self._show_progress()
                    yield Job(
                        number=trial.number,
                        row=row,
                        point=Point(trial.params, trial.keys),
                        place=self._place(round_),
                        split=split,
                        confirms=True,
                        on_event=partial(self._keep_view_alive, row),
                        on_outcome=partial(self._store, trial.number, round_),
                    )

    def _store(self, number: int, round_: int, outcome: Outcome) -> None:
        fold, repeat = self._place(round_)
        fields = outcome.result.result_fields()
        record = EvaluationRecord(number=number, fold=fold, repeat=repeat, confirms=True, **fields)
        self._writer.add(record)
        self._scores[number][round_] = self._score(record)
        for notice in record.notices:
            say_again(notice)
        if record.status == "failed":
            notify(f"A finalist failed when it ran again, and cannot win: {record.error}")
        self._show_progress()

    def _place(self, round_: int) -> tuple[int, int]:
        repeat, fold = divmod(round_, self._folds)
        return fold, repeat

    def _score(self, record: EvaluationRecord) -> float:
        score = self._objective.score(record)
        return math.nan if score is None else score

    def _keep_view_alive(self, row: int, event: Event) -> bool:
        if isinstance(event, EpochEnded):
            self._status.explorer.epoch_ended(row, event.logs)
        return False

    def _show_progress(self) -> None:
        done = sum(map(len, self._scores.values()))
        total = len(self._scores) * len(self._splits)
        self._status.explorer.update_heading(activity=f"Confirming: {done} of {total} evaluations")


def _prefix(scores: Mapping[int, float]) -> list[float]:
    """The scores of the rounds from the first on, up to a missing one or with a failed one."""
    prefix: list[float] = []
    while len(prefix) in scores and not _has_failed(prefix):
        prefix.append(scores[len(prefix)])
    return prefix


def _has_failed(prefix: Sequence[float]) -> bool:
    return bool(prefix) and math.isnan(prefix[-1])
