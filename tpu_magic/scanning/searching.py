"""From the options that choose trials to a search that is ready to go on with a stored run."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpu_magic.common.arguments import require_one_of
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.scanning.rules import Rules
from tpu_magic.search import grid_search
from tpu_magic.search.grid_search import GridSearch, Searcher
from tpu_magic.search.limits import MOST_TRIALS, too_many_trials
from tpu_magic.search.plan import Place, ResumePlan, Wants, plan_resume
from tpu_magic.search.space import Branch, Point, Space
from tpu_magic.search.starting_points import starting_points
from tpu_magic.storage import RunWriter

if TYPE_CHECKING:
    from tpu_magic.search.pruning import Pruning


@dataclass(frozen=True, kw_only=True)
class Search:
    """What the loop works through."""

    space: Space
    plan: ResumePlan
    searcher: Searcher
    pruning: "Pruning | None"
    places: Sequence[Place]  # Of each trial's evaluations, in the order in which they count.
    is_open_ended: bool
    one_at_a_time: bool  # Whether the next trial must wait for what this one teaches.
    shares_the_device: bool  # Whether trials in flight slow each other down.

    @property
    def unrun(self) -> int:
        """Before the loop starts."""
        return len(self.plan.pending) + self.searcher.remaining

    def rows(self) -> dict[int, int]:
        """Each trial's row by its number. The two differ where stored trials are left out."""
        numbers = {trial.number for trial in self.plan.known}
        numbers.update(pending.number for pending in self.plan.pending)
        numbers.update(self.plan.gaps[: self.searcher.remaining])
        return {number: row for row, number in enumerate(sorted(numbers))}


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    space: Space
    points: list[dict[str, Any]] | None  # Those that a Talos `ParamSpace` has chosen already.
    wishes: Sequence[tuple[Branch, Point]]  # From `start_with`.
    rules: Rules
    one_at_a_time: bool
    shares_the_device: bool

    def __post_init__(self) -> None:
        rules, limits = self.rules, self.rules.limits
        if rules.search != "grid":
            names = ("grid", "random", "tpe")
            _require_optuna("search", rules.search, "sample_independent", names, "sampler")
            size = self.space.size
            if not limits.is_open_ended(size) and limits.count(size) > MOST_TRIALS:
                raise too_many_trials(limits.count(size))
            if rules.reduction.reduction_method is not None or self.points is not None:
                what = "`reduction_method`" if self.points is None else "A `ParamSpace`"
                raise TpuMagicError(f"{what} works only on a grid. Remove it, or remove `search`.")
        elif self.points is None:
            grid_search.check_grid(self.space, limits)
        if rules.prune is not None:
            _require_optuna("prune", rules.prune, "prune", ("median", "hyperband"), "pruner")

    def open(self, writer: RunWriter, folds: int) -> Search:
        rules, run = self.rules, writer.run
        places = [(fold, repeat) for repeat in range(rules.repeats) for fold in range(folds)]
        stored = [Point(t.params, t.keys) for _, t in sorted((run.started | run.trials).items())]
        starts = starting_points(self.wishes, stored, rules.limits, run.header.seed)
        wants = Wants(places, rules.retry, rules.prune is not None)
        plan = plan_resume(run, self.space, rules.limits, starts, wants)
        pruning = None
        if rules.prune is not None:
            from tpu_magic.search.pruning import Pruning

            pruning = Pruning(rules.prune, rules.objective, between_folds=len(places) > 1)
        return Search(
            space=self.space,
            plan=plan,
            searcher=self._searcher(writer, plan.points),
            pruning=pruning,
            places=places,
            is_open_ended=rules.search != "grid" and rules.limits.is_open_ended(self.space.size),
            one_at_a_time=self.one_at_a_time,
            shares_the_device=self.shares_the_device,
        )

    def _searcher(self, writer: RunWriter, taken: list[Point]) -> Searcher:
        space, rules = self.space, self.rules
        if rules.search != "grid":
            from tpu_magic.search.optuna_search import OptunaSearch

            seed = writer.run.header.seed
            return OptunaSearch(rules.search, space, rules.limits, rules.objective, taken, seed)
        if self.points is None:
            plan = grid_search.plan_grid(space, rules.limits, writer)
        else:
            plan = grid_search.plan_of_points(space, self.points)
        is_sample = rules.limits.sample is not None or self.points is not None
        return GridSearch(space, plan, taken, rules.reduction, writer, is_sample=is_sample)


def _require_optuna(option: str, value: Any, method: str, names: Sequence[str], kind: str) -> None:
    if not hasattr(value, method) or isinstance(value, type):
        require_one_of(option, value, names, f", or an instance of an Optuna {kind}")
    try:
        import_module("optuna")
    except ImportError:
        raise TpuMagicError(
            f'`{option}` needs Optuna. Install it with `pip install "tpu_magic[optuna]"`, or with '
            "`%pip install optuna` in a notebook."
        ) from None
