"""What each parameter does to a trial's standing, with the others held equal.

The model is a sum of one curve a parameter, fitted by least squares. A standing is a rank or a
bounded score, so that the worst trials do not drown the differences among the best.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tpu_magic.advice.values import category_of, count, positions
from tpu_magic.search.dimensions import Dimension
from tpu_magic.storage import TrialRecord

_MOST_TRIALS = 1000
_MOST_CATEGORIES = 30
_FEWEST_SPARE_TRIALS = 4  # Trials beyond the model's coefficients, which measure its error.
_SPARE_TO_RULE_OUT = 6
_LEAST_ERROR = 1e-6


class LeastSquares:
    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        # A trace of ridge: what the trials do not determine gets a huge error, and no exception.
        self._inverse = np.linalg.inv(x.T @ x + 1e-8 * np.eye(x.shape[1]))
        self.weights = self._inverse @ (x.T @ y)
        self.fitted = x @ self.weights
        self.squares = float(((y - self.fitted) ** 2).sum())
        self.spare = len(y) - round(float(((x @ self._inverse) * x).sum()))
        self.variance = max(self.squares / max(self.spare, 1), _LEAST_ERROR**2)

    def difference(self, first: int, second: int) -> tuple[float, float]:
        """One weight less another, and the standard error of that."""
        pair = self._inverse[np.ix_([first, second], [first, second])]
        spread = max(pair[0, 0] + pair[1, 1] - 2 * pair[0, 1], 1e-12)
        gap = self.weights[first] - self.weights[second]
        return float(gap), float(np.sqrt(self.variance * spread))

    def reach(self) -> float:
        """How many standard errors a 95% interval reaches to each side."""
        from scipy.special import stdtrit

        return float(stdtrit(max(self.spare, 1), 0.975))

    def chance_of_gain_over(self, smaller: "LeastSquares") -> float:
        """The p-value of the F-test against a model with fewer columns."""
        from scipy.special import fdtrc

        extra = smaller.spare - self.spare
        if extra < 1 or self.spare < 1:
            return 1.0
        gain = max(smaller.squares - self.squares, 0) / extra
        return float(fdtrc(extra, self.spare, gain / self.variance))


class Effects:
    """`names` are the parameters that vary, or none if the trials are too few for the model."""

    def __init__(
        self, trials: Sequence[TrialRecord], y: np.ndarray, space: Mapping[str, Dimension]
    ) -> None:
        self.names: list[str] = []
        if len(trials) <= _FEWEST_SPARE_TRIALS:
            return
        self._stride = -(-len(trials) // _MOST_TRIALS)
        trials, self._y = trials[:: self._stride], y[:: self._stride]
        for knots in (5, 4, 3):
            blocks = {name: _columns(name, each, trials, knots) for name, each in space.items()}
            self._blocks = {n: b for n, b in blocks.items() if np.ptp(b, axis=0).any()}
            coefficients = 1 + sum(block.shape[1] - 1 for block in self._blocks.values())
            if len(trials) >= 2 * coefficients:
                break
        if self._blocks and len(trials) >= coefficients + _FEWEST_SPARE_TRIALS:
            self.names = list(self._blocks)
            self.model = self._fit(list(self._blocks.values()))

    def can_rule_out(self) -> bool:
        """Whether its error is well measured, and smaller than what the parameters do."""
        half = max(float(self._y.var(ddof=1)) / 2, _LEAST_ERROR**2)
        return self.model.spare >= _SPARE_TO_RULE_OUT and self.model.variance <= half

    def columns_of(self, name: str) -> range:
        """A parameter's weights in the model: one a category, or its knots from low to high."""
        widths = [block.shape[1] for block in self._blocks.values()]
        place = self.names.index(name)
        start = 1 + sum(widths[:place])
        return range(start, start + widths[place])

    def chance_of_no_effect(self, name: str) -> float:
        """The p-value of a parameter's curve."""
        others = [block for other, block in self._blocks.items() if other != name]
        return self.model.chance_of_gain_over(self._fit(others))

    def slope(self, name: str, x: np.ndarray) -> float:
        """Of a straight line in place of a parameter's curve. `x` has a number for each trial."""
        others = [block for other, block in self._blocks.items() if other != name]
        return float(self._fit([*others, x[:: self._stride, None]]).weights[-1])

    def chance_of_no_interaction(self, name: str) -> float:
        """The p-value of an effect that depends on another parameter, or on being a good trial."""
        slopes = {
            other: block @ np.linspace(-1, 1, block.shape[1])
            for other, block in self._blocks.items()
        }
        own = slopes.pop(name)
        products = [(own * other)[:, None] for other in [*slopes.values(), self.model.fitted]]
        return self._fit([*self._blocks.values(), *products]).chance_of_gain_over(self.model)

    def _fit(self, blocks: Sequence[np.ndarray]) -> LeastSquares:
        return LeastSquares(np.hstack([np.ones((len(self._y), 1)), *blocks]), self._y)


def _columns(
    name: str, dimension: Dimension, trials: Sequence[TrialRecord], knots: int
) -> np.ndarray:
    if dimension.numbers is None:
        found, codes = np.unique([category_of(t, name) for t in trials], return_inverse=True)
        if len(found) > _MOST_CATEGORIES:
            return np.ones((len(trials), 1))
        return np.eye(len(found))[codes]
    # A curve of straight pieces: each trial's weight is shared by the two knots beside it.
    knots = int(min(knots, count(dimension)))
    places = positions(dimension, [trial.params[name] for trial in trials]) * (knots - 1)
    return (1 - abs(places[:, None] - np.arange(knots))).clip(min=0)
