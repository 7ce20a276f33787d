"""Which parameters matter: permutation importance of a random forest, by scikit-learn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tpu_magic.common.notices import counted
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.labels import Level
from tpu_magic.storage.trials import never_read

_FEWEST_TRIALS = 10
_FEWEST_TRIALS_A_PARAMETER = 3
_MOST_TRIALS = 1000  # A random sample of these ranks as well as more would, in bounded time.
_TREES = 32
_LEAST_EXPLAINED = 0.1
_ABSENT = Level("")


@dataclass(frozen=True)
class Importance:
    shares: dict[str, float] = field(default_factory=dict)
    """Each varying parameter's share, largest first. Empty if no ranking would be honest."""
    note: str = ""


def obstacle(board: Board) -> Importance | None:
    """Why there can be no ranking yet. This is cheap, where `rank_parameters` is not."""
    varying = len(board.varying_params())
    needed = max(_FEWEST_TRIALS, _FEWEST_TRIALS_A_PARAMETER * varying)
    if (known := len(board.scores.evidence)) < needed:
        return Importance(
            note=f"Too few trials to rank parameters: {known} with a score, {needed} needed."
        )
    return None if varying else Importance(note="No parameter varies.")


def rank_parameters(board: Board) -> Importance:
    if refusal := obstacle(board):
        return refusal
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.inspection import permutation_importance

    # Own generators throughout: drawing from NumPy's global one would change a seeded scan.
    known = board.searched.order(board.scores.evidence)
    rows = [known[i] for i in np.random.default_rng(0).permutation(len(known))[:_MOST_TRIALS]]
    unread = never_read(known)
    if not (names := [name for name in board.varying_params() if name not in unread]):
        return Importance(note="The model function reads no parameter that varies.")
    table = [board.levels[row.number] for row in rows]
    x = np.column_stack([_codes([levels.get(name, _ABSENT) for levels in table]) for name in names])
    # Ranks, so that one exploded loss does not decide what matters among all the rest.
    y = board.searched.percentiles(rows)
    if not np.ptp(y):
        return Importance(note="Every trial has the same score, so no parameter matters.")

    forest = RandomForestRegressor(_TREES, min_samples_leaf=2, oob_score=True, random_state=0)
    explained = forest.fit(x, y).oob_score_
    if explained < _LEAST_EXPLAINED:
        return Importance(note="The parameters do not predict the score, so there is no ranking.")
    drops = permutation_importance(forest, x, y, n_repeats=3, random_state=0).importances_mean
    drops = drops.clip(min=0)
    shares = {names[i]: float(drops[i] / drops.sum()) for i in np.argsort(-drops, kind="stable")}
    pruned = sum(row.status == "pruned" for row in rows)
    note = (
        f"Permutation importance in a random forest on {counted(len(rows), 'trial')}"
        f"{f', {pruned:,} of them pruned' if pruned else ''}"
        f" (out-of-bag R² {explained:.2f})."
    )
    return Importance(shares, note)


def _codes(levels: Sequence[Level]) -> list[int]:
    """Each value's place among the distinct ones, numbers in order. Trees need no more."""
    keys = [(-np.inf if level.number is None else level.number, level.label) for level in levels]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return [places[key] for key in keys]
