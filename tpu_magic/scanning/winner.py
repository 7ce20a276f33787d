"""After the search: confirming the best trials, and training the winner on all rows."""

from collections.abc import Iterator, Sequence

from tpu_magic.common.notices import counted, inform, notify
from tpu_magic.data.splits import ALL_ROWS
from tpu_magic.evaluation.averaging import obstacle_to_average
from tpu_magic.evaluation.curves import median_script
from tpu_magic.scanning.searching import Search
from tpu_magic.scanning.trial_loop import PROGRESS, Job, Loop
from tpu_magic.scanning.view import conclude
from tpu_magic.search.confirmation import SAME_RESULT, Rounds, caveat_of, ranking_of
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.storage import TrialRecord
from tpu_magic.storage.disk import remove


def settle_winner(search: Search, loop: Loop) -> None:
    """Confirm, restore and refit the best trials as the options ask, and sum the scan up."""
    options, run, view = loop.options, loop.run, loop.view
    if finalists := options.ranking.contenders(run.shown_trials())[: options.finalists]:
        _confirm(loop, finalists)
    search.restore_models()
    ranking, trials = ranking_of(run), run.shown_trials()
    if options.refit is not False and (winners := ranking.contenders(trials)):
        _refit(loop, winners[0])
    if runner := loop.runner:
        details = view.session.details
        view.update(details=details | {"together": max(runner.together, details["together"])})
        has_trained = any(trial.train_seconds for trial in trials)
        could_gain = has_trained and options.fast and view.session.backend == "jax"
        if note := (search.note if could_gain else "") or runner.note:
            view.remark(note)
    if not search.unrun and not loop.budget.has_passed():
        remove(run.path / PROGRESS)  # What is left belongs to trials that are no longer wanted.
    if not finalists and (caveat := caveat_of(run, ranking)):
        view.say_unless_shown(caveat)
    conclude(view.explorer, run, view.session, trials)
    loop.keeper.conclude(ranking)


def _confirm(loop: Loop, finalists: Sequence[TrialRecord]) -> None:
    """Run the finalists again, on seeds and splits that did not select them.

    A round runs every finalist on one split with one seed. The clock may end it between two.
    """
    budget, splits, ranking = loop.budget, loop.setup.splits, loop.options.ranking
    fresh = splits.fresh or [0] * CONFIRMING_EVALUATIONS
    rounds = Rounds(loop.run, finalists, ranking, *splits.likeness(fresh), retry=loop.options.retry)
    total = len(finalists) * len(fresh)
    loop.forecast.confirmations = total - rounds.evaluations

    def show_progress() -> None:
        phase = f"confirming ({rounds.evaluations} of {total} evaluations)"
        loop.view.explorer.update_heading(phase=phase)

    def evaluate(number: int, round_: int) -> Job:
        show_progress()
        trial, place = loop.run.started[number], rounds.place(round_)
        record = yield from loop.submit(trial, "confirmation", place, fresh[round_]).wait()
        rounds.add(record)
        if record.status == "failed":
            notify(f"A finalist failed when it ran again, and cannot win: {record.error}")
        show_progress()

    def jobs() -> Iterator[Job | None]:
        for round_ in range(len(fresh)):
            if round_ == rounds.probes:
                while loop.forecast.running:
                    yield None
                if rounds.are_copies():
                    return
            while not budget.has_room(len(finalists), searching=False):
                yield None
            if budget.is_over(len(finalists), searching=False):
                return
            for trial in finalists:
                if rounds.lacks(trial.number, round_):
                    yield evaluate(trial.number, round_)

    loop.work_through(jobs())
    loop.forecast.confirmations = 0
    loop.view.explorer.update_heading(phase="")
    confirmation = rounds.judged()
    if confirmation is None:
        notify(
            "The `time_limit` left no time for `confirm`, so the winner is the search's own. "
            "Run the cell again to confirm it."
        )
        return
    loop.writer.add(confirmation)
    if rounds.are_copies():
        notify(f"{SAME_RESULT} So `confirm` has stopped early.")
    elif rounds.finished < len(fresh):
        loop.view.remark(
            f"The `time_limit` ended the confirmation after "
            f"{counted(rounds.finished, 'evaluation')} of each finalist, out of {len(fresh)}."
        )


def _refit(loop: Loop, winner: TrialRecord) -> None:
    """Unless it was asked for, it is only for a winner whose models cannot be averaged."""
    run, stored, asked = loop.run, loop.run.refit_of(winner), loop.options.refit
    obstacle = None if asked else obstacle_to_average(winner.evaluations)
    is_wanted = asked or (obstacle and all(each.model for each in winner.evaluations))
    if not is_wanted or (stored and run.keeps_model(stored) and not run.has_lost_model(stored)):
        return
    if loop.budget.has_passed():
        loop.view.remark("The `time_limit` left no time for `refit`. Run the cell again for it.")
        return
    if obstacle:
        inform(
            "The winner is trained again on all rows. Its models cannot be averaged, because "
            f"{obstacle}."
        )
    loop.view.explorer.update_heading(phase="refitting the winner on all rows")
    trial, script = run.started[winner.number], median_script(winner.evaluations)
    future = loop.submit(trial, "refit", (0, 0), ALL_ROWS, refit=script)
    loop.work_through(iter([future.wait()]))
    if (record := future.record) and record.status != "completed":
        notify(
            "The refit failed, so `best_model()` refuses. The scan's results stand, and "
            f"`load_model({future.evaluation.trial})` gives the search's model. "
            f"{record.error}\n{record.traceback or ''}".strip()
        )
