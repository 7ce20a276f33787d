"""Choosing trials with an Optuna sampler, through ask and tell."""

import random
from collections.abc import Sequence
from numbers import Real
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.scanning.options import MOST_TRIALS, Limits, require_one_of, too_many_trials
from tpu_magic.scanning.search.objective import Objective
from tpu_magic.scanning.search.space import Choices, Point, Space
from tpu_magic.storage import TrialRecord

_NEIGHBOURS_TRIED = 300


def import_optuna(option: str) -> Any:
    try:
        import optuna
    except ImportError:
        raise TpuMagicError(
            f'`{option}` needs Optuna. Install it with `pip install "tpu_magic[optuna]"`, or with '
            "`%pip install optuna` in a notebook."
        ) from None
    return optuna


def new_study(optuna: Any, objective: Objective, **settings: Any) -> Any:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        # Hyperband draws its brackets from the name, so a resumed scan needs the same one.
        return optuna.create_study(
            study_name="tpu_magic", direction=f"{objective.direction}imize", **settings
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


def curve_of(trial: TrialRecord, objective: Objective) -> dict[int, float]:
    return dict(enumerate(trial.history.get(objective.metric, ()), start=1))


def check_search(search: Any, space: Space, limits: Limits) -> None:
    if not hasattr(search, "sample_independent") or isinstance(search, type):
        names = ("grid", "random", "tpe")
        require_one_of("search", search, names, ", or an instance of an Optuna sampler")
    import_optuna("search")
    if (count := limits.count(space.size)) > MOST_TRIALS:
        raise too_many_trials(count)


class OptunaSearch:
    """Never tries a point twice: a second try would have the same seed, and so the same score."""

    def __init__(
        self,
        search: Any,
        space: Space,
        limits: Limits,
        objective: Objective,
        known: Sequence[TrialRecord],
        seed: int,
    ) -> None:
        self._optuna = import_optuna("search")
        self._search, self._space, self._limits = search, space, limits
        self._objective, self._seed = objective, seed
        self._taken = {Point(trial.params, trial.keys).key for trial in known}
        self._asked: dict[Any, Any] = {}
        self._axes = {
            name: _Axis(self._optuna, choices, is_ordinal=search == "tpe")
            for name, choices in space.choices.items()
        }
        self._distributions = {
            name: self._axes.get(name, dimension).distribution  # type: ignore[union-attr]
            for name, dimension in space.dimensions.items()
        }
        self._study = new_study(self._optuna, objective, sampler=self._sampler(seed % 2**32))
        self.remaining = max(0, limits.count(space.size) - len(known))

    def ask(self) -> Point | None:
        if self.remaining == 0:
            return None
        # Seeded for each trial, so that a resumed scan goes on as an unbroken one would.
        chance = random.Random(f"{self._seed} {len(self._taken)}")
        self._study.sampler = self._sampler(chance.getrandbits(32))
        asked = self._study.ask(self._distributions)
        point: Point | None = self._point(asked.params)
        if point is not None and not self._is_free(point):
            self._finish(asked, None, self._optuna.trial.TrialState.FAIL)
            point, asked = self._free_point_near(asked, chance), None
        if point is None:
            self.remaining = 0
            return None
        self.remaining = max(0, self.remaining - 1)
        self._taken.add(point.key)
        self._asked[point.key] = asked
        return point

    def tell(self, trial: TrialRecord) -> None:
        states = self._optuna.trial.TrialState
        score = self._objective.score(trial)
        # To a sampler, a pruned trial without a curve is the worst: just right for a failure.
        state = states.PRUNED if score is None else states.COMPLETE
        curve = curve_of(trial, self._objective) if trial.status == "pruned" else {}
        asked = self._asked.pop(Point(trial.params, trial.keys).key, None)
        if asked is not None:
            for step, value in curve.items():
                asked.report(value, step)
            self._finish(asked, score, state)
            return
        coordinates = self._space.coordinates(trial.params, trial.keys) or {}
        params = {
            name: self._axes[name].labels[where] if name in self._axes else where
            for name, where in coordinates.items()
        }
        self._study.add_trial(
            self._optuna.trial.create_trial(
                state=state,
                value=score,
                params=params,
                distributions=self._distributions,
                intermediate_values=curve,
            )
        )

    def _sampler(self, seed: int) -> Any:
        samplers = self._optuna.samplers
        if self._search == "random":
            return samplers.RandomSampler(seed)
        return samplers.TPESampler(seed=seed) if self._search == "tpe" else self._search

    def _finish(self, asked: Any, score: float | None, state: Any) -> None:
        try:
            self._study.tell(asked, score, state)
        except RuntimeError as error:
            # A sampler that has run out calls `study.stop()`, which only `optimize` allows.
            if "Study.stop" not in str(error):
                raise
            self.remaining = 0

    def _point(self, params: dict[str, Any]) -> Point:
        return self._space.point(
            {
                name: self._axes[name].position(value) if name in self._axes else value
                for name, value in params.items()
            }
        )

    def _is_free(self, point: Point) -> bool:
        allows = self._limits.allows
        return point.key not in self._taken and (allows is None or bool(allows(dict(point.params))))

    def _free_point_near(self, asked: Any, chance: random.Random) -> Point | None:
        """Redraw one parameter, then more and more; at last, look through the whole grid."""
        draw = self._optuna.samplers.RandomSampler(chance.getrandbits(32)).sample_independent
        names = [name for name, shape in self._distributions.items() if not shape.single()]
        for attempt in range(_NEIGHBOURS_TRIED):
            params = asked.params
            for name in chance.sample(names, min(len(names), 1 + attempt // 20)):
                params[name] = draw(self._study, asked, name, self._distributions[name])
            if self._is_free(point := self._point(params)):
                return point
        grid = map(self._space.point_at, range(min(self._space.size or 0, MOST_TRIALS)))
        return next(filter(self._is_free, grid), None)


class _Axis:
    """A list of values as an Optuna distribution, with the label that Optuna sees for each."""

    def __init__(self, optuna: Any, choices: Choices, *, is_ordinal: bool) -> None:
        values = choices.values
        is_numeric = all(isinstance(v, Real) and not isinstance(v, bool) for v in values)
        is_plain = all(v is None or type(v) in (bool, int, float, str) for v in values)
        if is_ordinal and is_numeric and len(values) > 2:
            # By rank, so that a good learning rate also speaks for its neighbours.
            ranking = sorted(range(len(values)), key=values.__getitem__)
            self.labels = sorted(range(len(values)), key=ranking.__getitem__)
            self.distribution = optuna.distributions.IntDistribution(0, len(values) - 1)
        else:
            is_distinct = is_plain and len(set(values)) == len(values)
            self.labels = values if is_distinct else list(range(len(values)))
            self.distribution = optuna.distributions.CategoricalDistribution(self.labels)

    def position(self, label: Any) -> int:
        return self.labels.index(label)
