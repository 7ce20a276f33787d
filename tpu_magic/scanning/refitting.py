"""The refit: the winner once more, on all rows. It has no honest score, and keeps none."""

from tpu_magic.common.notices import inform, notify
from tpu_magic.data.splits import ALL_ROWS
from tpu_magic.evaluation.averaging import obstacle_to_average
from tpu_magic.evaluation.runner import Event
from tpu_magic.evaluation.script import median_script
from tpu_magic.scanning.loop import Assignment, Loop
from tpu_magic.search.space import Point
from tpu_magic.storage import EvaluationRecord, Result, TrialRecord


class Refitting:
    """Unless it was `asked` for, it runs only for a winner whose models cannot be averaged."""

    def __init__(self, loop: Loop, row: int, winner: TrialRecord, *, asked: bool) -> None:
        self._loop, run = loop, loop.writer.run
        evaluations, stored = run.evaluations_of(winner), run.refit_of(winner)
        self._obstacle = None if asked else obstacle_to_average(evaluations)
        is_wanted = asked or (self._obstacle and all(each.model for each in evaluations))
        assignment = Assignment(
            number=winner.number,
            row=row,
            point=Point(winner.params, winner.keys),
            place=(0, 0),
            split=ALL_ROWS,
            refit=median_script(evaluations),
            save_model=True,
        )
        is_stored = stored is not None and not run.has_lost_model(stored)
        self._assignments = [assignment] if is_wanted and not is_stored else []

    def run(self) -> None:
        status = self._loop.status
        if not self._assignments:
            return
        if self._loop.budget.has_passed():
            status.remark("The `time_limit` left no time for `refit`. Run the cell again for it.")
            return
        if self._obstacle:
            inform(
                "The winner is trained again on all rows. Its models cannot be averaged, because "
                f"{self._obstacle}."
            )
        status.explorer.update_heading(activity="Refitting the winner on all rows")
        try:
            self._loop.run(self)
        finally:
            status.explorer.update_heading(activity="")

    def next_assignment(self) -> Assignment | None:
        return self._assignments.pop() if self._assignments else None

    def hear(self, assignment: Assignment, event: Event) -> bool:
        return False

    def settle(self, assignment: Assignment, result: Result) -> Result:
        return result

    def take(
        self, assignment: Assignment, record: EvaluationRecord, error: BaseException | None
    ) -> None:
        if record.status != "completed":
            notify(
                "The refit failed, so `best_model()` refuses. The scan's results stand, and "
                f"`load_model({assignment.row})` gives the search's model. "
                f"{record.error}\n{record.traceback or ''}".strip()
            )
