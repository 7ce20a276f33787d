"""What the finalists' fresh scores say: an interval for each, and which are tied with the best.

Splits of one data set share rows, so their scores vary less than those of new data would. Nadeau
and Bengio's correction widens the variance for that. The best is picked after its scores are seen,
so the intervals and the paired t-tests also have Bonferroni's: over the finalists, and over all
pairs of them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, combinations
from operator import or_

import numpy as np

from tpu_magic.common.notices import listed
from tpu_magic.explorer.labels import digits_to_tell_apart, score_text
from tpu_magic.search.objective import why_unranked
from tpu_magic.storage import (
    Confirmation,
    EvaluationRecord,
    Place,
    Ranking,
    Result,
    StoredRun,
    TrialRecord,
)
from tpu_magic.storage.ranking import bounds_of

_RISK = 0.05
_MOST_DIGITS = 13  # A function may return float64 scores.
_FEWEST_ROUNDS = 2  # One score has no spread.
_REPEATED_PROBES = 2  # So many rounds on splits that ran before show whether seeds matter.
SAME_RESULT = (
    "The model function gives the same result with every seed, as when it calls "
    "`set_random_seed` or seeds its layers, and copies of one run are no evidence. Remove its "
    "own seeds: the scan seeds each call."
)
# An accuracy often comes twice by chance. So many runs and distinct numbers together do not.
_ENOUGH = 5
# A call of another width may round otherwise. In bfloat16 that grows as large as a seed's effect,
# so only runs of one width agree, and any two of the runs count.
_ROUNDING = 1e-5


class Rounds:
    """The finalists' evaluations. A round has one of each, on one split and with one seed.

    `splits` says which of the distinct splits each round runs on, and `overlap` how many rows
    they validate on for each that they train on. With `retry`, failures count as not yet run.
    """

    def __init__(
        self,
        run: StoredRun,
        finalists: Sequence[TrialRecord],
        ranking: Ranking,
        splits: list[int],
        overlap: float,
        *,
        retry: bool = False,
    ) -> None:
        self._ranking, self._splits, self._overlap = ranking, splits, overlap
        self._folds = 1 + max(each.fold for each in finalists[0].evaluations)
        self._records: dict[int, dict[Place, EvaluationRecord]] = {t.number: {} for t in finalists}
        for number in self._records:
            for place in map(self.place, range(len(splits))):
                stored = run.evaluations.get((number, "confirmation", place))
                if stored and not (retry and stored.status == "failed"):
                    self.add(stored)
        distinct = len(set(splits))
        repeats_a_set = len(set(splits[:distinct])) == distinct <= len(splits) - _REPEATED_PROBES
        # After so many rounds, more would only be copies if the seeds change nothing.
        self.probes = distinct + _REPEATED_PROBES if repeats_a_set else None

    def place(self, round_: int) -> Place:
        repeat, fold = divmod(round_, self._folds)
        return fold, repeat

    def add(self, record: EvaluationRecord) -> None:
        self._records[record.number][record.place] = record

    def lacks(self, number: int, round_: int) -> bool:
        return self.place(round_) not in self._records[number] and not self._has_failed(number)

    @property
    def evaluations(self) -> int:
        return sum(map(len, self._records.values()))

    @property
    def finished(self) -> int:
        """How many rounds all the finalists that did not fail have run."""
        return min(map(len, self._sound()), default=len(self._splits))

    def are_copies(self) -> bool:
        if self.probes is None or self.finished < self.probes:
            return False
        repeated = range(self.probes - _REPEATED_PROBES, self.probes)
        pairs, sound = [(self._splits.index(self._splits[n]), n) for n in repeated], self._sound()
        if _are_copies((own[one], own[other]) for own in sound for one, other in pairs):
            return True
        alike = [
            (one, other)
            for one, other in combinations(range(self.probes), 2)
            if self._splits[one] == self._splits[other]
        ]
        return bool(sound) and all(
            any(_are_copies([(own[one], own[other])]) for one, other in alike) for own in sound
        )

    def judged(self) -> Confirmation | None:
        """None if too few rounds have finished."""
        are_copies = self.are_copies()
        rounds = self.probes if self.probes and are_copies else self.finished
        if rounds < _FEWEST_ROUNDS:
            return None
        scores = {}
        for number in self._records:
            own = self._in_order(number)
            counted = own if self._has_failed(number) else own[:rounds]
            scores[number] = np.array(list(map(self._ranking.score, counted)), float)
        splits = self._splits[:rounds]
        return compare(self._ranking, scores, splits, self._overlap, are_copies=are_copies)

    def _in_order(self, number: int) -> list[EvaluationRecord]:
        """From the first round on, up to a missing one or with a failed one."""
        own: list[EvaluationRecord] = []
        while record := self._records[number].get(self.place(len(own))):
            own.append(record)
            if self._ranking.score(record) is None:
                break
        return own

    def _has_failed(self, number: int) -> bool:
        return any(self._ranking.score(last) is None for last in self._in_order(number)[-1:])

    def _sound(self) -> list[list[EvaluationRecord]]:
        return [self._in_order(number) for number in self._records if not self._has_failed(number)]


def compare(
    ranking: Ranking,
    scores: Mapping[int, np.ndarray],
    splits: list[int],
    overlap: float,
    *,
    are_copies: bool = False,
) -> Confirmation:
    """`scores` has each finalist's by its number, one for each of `splits`. NaN is a failure."""
    from scipy.special import stdtrit

    on_one_split = len(set(splits)) == 1
    # Where splits repeat, a split is one sample, however many seeds it ran with.
    groups = np.arange(len(splits)) if on_one_split else np.unique(splits, return_inverse=True)[1]
    samples = {
        number: np.bincount(groups, own) / np.bincount(groups)
        for number, own in scores.items()
        if np.isfinite(own).all()
    }
    sound = sorted(samples, key=lambda number: ranking.sign * samples[number].mean())

    def margin(values: np.ndarray, risk: float) -> float:
        if on_one_split and are_copies:
            return math.nan
        variance = values.var(ddof=1) * (1 / len(values) + (0 if on_one_split else overlap))
        return float(stdtrit(len(values) - 1, 1 - risk / 2) * math.sqrt(variance))

    pairs = max(1, math.comb(len(sound), 2))
    gaps = [samples[number] - samples[sound[0]] for number in sound]
    is_close = [not abs(gap.mean()) > margin(gap, _RISK / pairs) for gap in gaps]
    tied = list(accumulate(reversed(is_close), or_))[::-1]  # So is any that ranks above a tied one.
    mean = [float(samples[number].mean()) for number in sound]
    margins = [margin(samples[number], _RISK / len(sound)) for number in sound]
    unsound = [number for number in scores if number not in samples]
    bounds = bounds_of(ranking.metric, [score for number in sound for score in scores[number]])
    blanks = [math.nan] * len(unsound)
    return Confirmation(
        metric=ranking.metric,
        numbers=sound + unsound,
        mean=mean + blanks,
        low=np.subtract(mean, margins).clip(*bounds).tolist() + blanks,
        high=np.add(mean, margins).clip(*bounds).tolist() + blanks,
        evaluations=[len(scores[number]) for number in sound + unsound],
        tied=tied + [False] * len(unsound),
        splits=splits,
        overlap=overlap,
    )


def ranking_of(run: StoredRun) -> Ranking:
    """The last scan's ranking. A confirmation holds for as long as its finalists are the best."""
    session, stored = run.session, run.confirmation
    if session is None:
        return Ranking()
    ranking = Ranking.of(session)
    if stored is None or stored.metric != session.metric or not stored.numbers:
        return ranking
    finalists = ranking.contenders(run.shown_trials())[: len(stored.numbers)]
    if {trial.number for trial in finalists} != set(stored.numbers):
        return ranking
    judged = Rounds(run, finalists, ranking, stored.splits, stored.overlap).judged()
    return replace(ranking, confirmation=judged or stored)


def failures_of(run: StoredRun, ranking: Ranking) -> dict[int, EvaluationRecord]:
    """For each finalist that failed when it ran again, the evaluation that shows why."""
    table = ranking.confirmation
    failed = set(table.numbers) - set(table.ranking) if table else ()
    failures: dict[int, EvaluationRecord] = {}
    for (number, purpose, _), record in run.evaluations.items():
        if purpose == "confirmation" and number in failed and ranking.score(record) is None:
            error = record.error or f"It gave no finite {ranking.metric!r}."
            failures.setdefault(number, replace(record, error=error))
    return failures


def caveat_of(run: StoredRun, ranking: Ranking) -> str | None:
    """A sentence for a run that has no winner, or not the confirmed one that was asked for."""
    if ranking.confirmation is not None:
        return None
    trials = run.shown_trials()
    if no_winner := why_unranked(trials, ranking) or nearest_miss(trials, ranking):
        return no_winner
    if not run.confirmation and not run.has_any("confirmation"):
        return None
    cause = "no longer counts, as its finalists are no longer the best trials"
    return (
        f"The confirmation {cause if run.confirmation else 'did not finish'}, so the winner is the "
        "search's own. Run the scan with `confirm` to confirm it."
    )


def nearest_miss(trials: Sequence[TrialRecord], ranking: Ranking) -> str | None:
    """A sentence, if only the constraints keep `trials`, a result's rows, from having a winner."""
    rows = {t.number: row for row, t in enumerate(trials) if t.status in ("completed", "pruned")}
    missing = [t for t in trials if t.number in rows and ranking.broken(t)]
    if not missing or any(map(ranking.can_win, trials)):
        return None
    nearest = min(missing, key=lambda t: (t.status != "completed", sum(ranking.shortfalls(t))))
    values = {each: each.value_in(nearest) for each in ranking.broken(nearest)}
    known = {each: value for each, value in values.items() if not math.isnan(value)}
    facts = [f"{value:.7g} for `{each}`" for each, value in known.items()]
    return (
        f"No trial meets the constraints. The nearest is trial {rows[nearest.number]}, with "
        f"{listed(facts or [f'no value for `{each}`' for each in values])}. Loosen them, or scan "
        "other parameters."
    )


def summary_of(confirmation: Confirmation, rows: Mapping[int, int]) -> str:
    """The confirmation in words. `rows` has each trial's row in the result, by its number."""
    ranking = confirmation.ranking
    if not ranking:
        return "Every finalist failed or diverged when it ran again, so no winner is confirmed."
    interval = confirmation.mean[0], confirmation.low[0], confirmation.high[0]
    # Nothing short of a perfect score may read as 1.
    digits = digits_to_tell_apart([*confirmation.mean, 1], interval, most=_MOST_DIGITS)
    mean, low, high = (score_text(value, digits) for value in interval)
    if math.isnan(confirmation.low[0]):
        return (
            f"Trial {rows[ranking[0]]} leads with {mean}, but that is not "
            "confirmed: with one split, and the same result from every seed, it is a single run."
        )
    clauses = [f"Trial {rows[ranking[0]]} wins with {mean} ({low} to {high})"]
    if not ranking[1:]:
        clauses[0] += ", but that is not confirmed, as no other finalist has a score"
    others = zip(ranking[1:], confirmation.tied[1:], strict=False)
    if tied := sorted(rows[number] for number, is_tied in others if is_tied):
        verb = "is" if len(tied) == 1 else "are"
        clauses.append(f"{_trials(tied)} {verb} as good, as far as this data can tell")
    elif ranking[1:]:
        clauses[0] += f", steadily ahead of {_trials(sorted(rows[n] for n in ranking[1:]))}"
    if failed := sorted(rows[number] for number in confirmation.numbers[len(ranking) :]):
        clauses.append(f"{_trials(failed)} failed or diverged when run again")
    sentence = "; ".join(clauses) + "."
    if len(set(confirmation.splits)) == 1:
        sentence += " Only the seeds varied, so any lead is on these validation rows alone."
    return sentence


def _trials(rows: Sequence[int]) -> str:
    return f"{'trial' if len(rows) == 1 else 'trials'} {listed([str(row) for row in rows])}"


def _are_copies(pairs: Iterable[tuple[Result, Result]]) -> bool:
    """Whether seeds change nothing. Each pair ran with two, on the same parameters and rows."""
    runs, distinct = 0, set()
    for one, other in pairs:
        own, theirs = _numbers(one), _numbers(other)
        if len(own) != len(theirs) or not np.allclose(own, theirs, rtol=_ROUNDING, atol=0):
            return False
        runs += 1
        distinct.update(own)
    return runs + len(distinct) >= _ENOUGH


def repeats_are_copies(evaluations: Sequence[EvaluationRecord]) -> bool:
    """Whether a trial's latest repeat is whole, and equals an earlier one."""
    folds = sum(each.repeat == 0 for each in evaluations)
    if len(evaluations) % folds:
        return False
    return any(
        _are_copies(zip(evaluations[start : start + folds], evaluations[-folds:], strict=True))
        for start in range(0, len(evaluations) - folds, folds)
    )


def _numbers(result: Result) -> list[float]:
    curves = [series for history in (result.history, *result.curves) for series in history.values()]
    numbers = [*result.metrics.values(), *(value for series in curves for value in series)]
    return list(filter(math.isfinite, numbers))
