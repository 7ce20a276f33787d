"""The confirmation: running the best trials again, on seeds and splits that did not select them."""

from collections.abc import Iterator, Mapping

from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.runner import Event
from tpu_magic.scanning.loop import Assignment, Loop
from tpu_magic.search.confirmation import Rounds
from tpu_magic.search.copies import SAME_RESULT
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.search.space import Point
from tpu_magic.storage import Confirmation, EvaluationRecord, Ranking, Result, TrialRecord


class Confirming:
    """A round runs every finalist on one split with one seed. The clock may end it between two."""

    def __init__(
        self,
        loop: Loop,
        finalists: Mapping[int, TrialRecord],
        ranking: Ranking,
        splits: Splits,
        *,
        retry: bool,
    ) -> None:
        """`finalists` are by their rows."""
        self._loop, self._finalists = loop, finalists
        self._splits = splits.fresh or [0] * CONFIRMING_EVALUATIONS
        self._rounds = Rounds(
            loop.writer.run,
            list(finalists.values()),
            ranking,
            *splits.likeness(self._splits),
            retry=retry,
        )
        self._assignments = self._all_assignments()

    def run(self) -> Confirmation | None:
        status, rounds = self._loop.status, self._rounds
        try:
            self._loop.run(self)
        finally:
            status.explorer.update_heading(activity="")
        confirmation = rounds.judged()
        if confirmation is None:
            notify(
                "The `time_limit` left no time for `confirm`, so the winner is the search's own. "
                "Run the cell again to confirm it."
            )
        elif rounds.are_copies():
            notify(f"{SAME_RESULT} So `confirm` has stopped early.")
        elif rounds.finished < len(self._splits):
            status.remark(
                "The `time_limit` ended the confirmation after "
                f"{counted(rounds.finished, 'evaluation')} of each finalist, out of "
                f"{len(self._splits)}."
            )
        return confirmation

    def next_assignment(self) -> Assignment | None:
        return next(self._assignments, None)

    def hear(self, assignment: Assignment, event: Event) -> bool:
        return False

    def settle(self, assignment: Assignment, result: Result) -> Result:
        return result

    def take(
        self, assignment: Assignment, record: EvaluationRecord, error: BaseException | None
    ) -> None:
        self._rounds.add(record)
        if record.status == "failed":
            notify(f"A finalist failed when it ran again, and cannot win: {record.error}")
        self._show_progress()

    def _all_assignments(self) -> Iterator[Assignment | None]:
        """None while it waits for those in flight."""
        budget, rounds = self._loop.budget, self._rounds
        for round_, split in enumerate(self._splits):
            if round_ == rounds.probes:
                while budget.in_flight:
                    yield None
                if rounds.are_copies():
                    return
            while not budget.has_room(len(self._finalists), searching=False):
                yield None
            if budget.is_over(searching=False):
                return
            for row, trial in self._finalists.items():
                if rounds.lacks(trial.number, round_):
                    self._show_progress()
                    yield Assignment(
                        number=trial.number,
                        row=row,
                        point=Point(trial.params, trial.keys),
                        place=rounds.place(round_),
                        split=split,
                        confirms=True,
                    )

    def _show_progress(self) -> None:
        done, total = self._rounds.evaluations, len(self._finalists) * len(self._splits)
        explorer = self._loop.status.explorer
        explorer.update_heading(activity=f"Confirming: {done} of {total} evaluations")
