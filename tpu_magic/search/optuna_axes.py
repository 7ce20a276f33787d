"""The parameters as Optuna's distributions. Importing this module imports Optuna."""

from collections.abc import Hashable
from numbers import Real
from typing import Any

import optuna
from optuna import distributions

from tpu_magic.common.interval import Interval
from tpu_magic.search.dimensions import Dimension, as_distribution
from tpu_magic.search.space import Branch, Space


class Axis:
    """How a sampler sees a dimension: its distribution, and the label of each value."""

    def __init__(self, name: str, dimension: Dimension, *, is_ordinal: bool) -> None:
        self.name = name
        self._labels: list[Any] | None = None  # None where a coordinate is its own label.
        self.distribution: Any
        if isinstance(dimension.values, Interval):
            self.distribution = as_distribution(dimension.values)
            return
        self.distribution = distributions.IntDistribution(0, (dimension.size or 1) - 1)
        if (values := dimension.listed) is None:
            return
        is_numeric = all(isinstance(v, Real) and not isinstance(v, bool) for v in values)
        is_plain = all(v is None or type(v) in (bool, int, float, str) for v in values)
        if is_ordinal and is_numeric and len(values) > 2:
            # By rank, so that a good learning rate also speaks for its neighbours.
            ranking = sorted(range(len(values)), key=values.__getitem__)
            self._labels = sorted(range(len(values)), key=ranking.__getitem__)
        else:
            is_distinct = is_plain and len(set(values)) == len(values)
            self._labels = values if is_distinct else list(range(len(values)))
            self.distribution = distributions.CategoricalDistribution(self._labels)

    def label(self, coordinate: Any) -> Any:
        return coordinate if self._labels is None else self._labels[coordinate]

    def coordinate(self, label: Any) -> Any:
        return label if self._labels is None else self._labels.index(label)

    def suggest(self, asked: optuna.Trial) -> Any:
        shape = self.distribution
        if isinstance(shape, distributions.CategoricalDistribution):
            return self.coordinate(asked.suggest_categorical(self.name, shape.choices))
        is_whole = isinstance(shape, distributions.IntDistribution)
        suggest: Any = asked.suggest_int if is_whole else asked.suggest_float
        label = suggest(self.name, shape.low, shape.high, step=shape.step, log=shape.log)
        return self.coordinate(label)


def axes_of(space: Space, *, is_ordinal: bool) -> dict[Branch, dict[str, Axis]]:
    """Branches that give a parameter the same values share what is learnt about it."""
    shared: dict[str, dict[Hashable, Axis]] = {}

    def axis(name: str, dimension: Dimension) -> Axis:
        forms = shared.setdefault(name, {})
        if dimension.signature not in forms:
            label = f"{name} ({len(forms) + 1})" if forms else name
            forms[dimension.signature] = Axis(label, dimension, is_ordinal=is_ordinal)
        return forms[dimension.signature]

    return {
        branch: {name: axis(name, dimension) for name, dimension in branch.dimensions.items()}
        for branch in space.branches
    }
