"""The refit: the winner once more, on all rows. It has no honest score, and keeps none."""

import math
import statistics
from collections.abc import Sequence

from tpu_magic.common.notices import notify
from tpu_magic.data.splits import ALL_ROWS
from tpu_magic.evaluation.runner import Event, Refit
from tpu_magic.scanning.loop import Assignment, Loop
from tpu_magic.search.space import Point
from tpu_magic.storage import EvaluationRecord, Result, TrialRecord


class Refitting:
    def __init__(self, loop: Loop, row: int, winner: TrialRecord, *, asked: bool) -> None:
        self._loop, run = loop, loop.writer.run
        self._plan = plan_of(run.evaluations_of(winner), run.session.metric if run.session else "")
        stored = run.refit
        is_stored = (
            stored is not None
            and (stored.number, stored.status) == (winner.number, "completed")
            and list(zip(stored.kept_epochs, stored.rates, strict=False)) == self._plan
            and stored.model not in run.removed_models
            and not run.has_lost_model(stored)
        )
        assignment = Assignment(
            number=winner.number,
            row=row,
            point=Point(winner.params, winner.keys),
            place=(0, 0),
            split=ALL_ROWS,
            refit=self._plan,
            save_model=True,
        )
        self._assignments = [] if is_stored or not asked else [assignment]

    def run(self) -> None:
        status = self._loop.status
        if self._assignments and self._loop.budget.has_passed():
            status.remark("The `time_limit` left no time for `refit`. Run the cell again for it.")
            return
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
                f"The refit failed, so `best_model()` is the search's own. The scan's results "
                f"stand. {record.error}\n{record.traceback or ''}".strip()
            )


def plan_of(evaluations: Sequence[Result], metric: str) -> Refit:
    """For each `fit`, the median of the evaluations' epochs, and of their rates in each epoch."""
    decided = [_decisions(each, metric) for each in evaluations]
    plan = []
    for fit in range(max(map(len, decided))):
        own = [each[fit] for each in decided if fit < len(each)]
        counts = [count for count, _ in own] + [0] * (len(decided) - len(own))
        epochs = math.ceil(statistics.median(counts))
        first = next((rates[:1] for _, rates in own if rates), [])
        curves = [rates or first for _, rates in own]  # An unchanged rate is not stored.
        rates = [
            statistics.median_high(curve[min(epoch, len(curve) - 1)] for curve in curves)
            for epoch in range(epochs if first else 0)
        ]
        plan.append((epochs, rates))
    return plan


def _decisions(result: Result, metric: str) -> Refit:
    if result.kept_epochs:
        rates = result.rates or [[] for _ in result.kept_epochs]
        return list(zip(result.kept_epochs, rates, strict=False))
    # Earlier releases kept only the history, which tells as much if there was one `fit`.
    scores = result.history.get(metric, [])
    kept = [n for n, score in enumerate(scores, 1) if score == result.metrics.get(metric)]
    is_last = not kept or kept[-1] == len(scores)
    epochs = result.epochs if is_last else kept[-1] * (result.epochs // len(scores))
    return [(epochs, result.history.get("learning_rate", []))]
