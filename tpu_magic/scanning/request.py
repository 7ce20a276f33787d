"""One call of `scan`, from its checked arguments to its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tpu_magic import storage
from tpu_magic.backends import choose_backend
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.connection import connect, describe_devices
from tpu_magic.scanning.data import ScanData, Splits, is_stream, shape_of
from tpu_magic.scanning.identity import resuming
from tpu_magic.scanning.loop import Rules, TrialLoop
from tpu_magic.scanning.result import LiveParts, ScanResult
from tpu_magic.scanning.search.grid_search import (
    GridSearch,
    Searcher,
    check_grid,
    plan_grid,
    plan_of_points,
)
from tpu_magic.scanning.search.optuna_search import OptunaSearch, check_search
from tpu_magic.scanning.search.pruning import check_pruner
from tpu_magic.scanning.search.space import Space
from tpu_magic.scanning.talos_adapter import split_rows
from tpu_magic.scanning.trials.runner import Listener, Runner, Setup
from tpu_magic.storage import RunWriter, Session
from tpu_magic.storage.values import label


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call of `scan`, with its arguments in order."""

    data: ScanData
    space: Space
    points: list[dict[str, Any]] | None  # Those that a Talos `ParamSpace` has chosen already.
    search: Any
    rules: Rules
    setup: Setup
    seed: int | None
    retry: bool
    workers: int | None
    cluster: str | None

    def __post_init__(self) -> None:
        if self.search != "grid":
            check_search(self.search, self.space, self.rules.limits)
            if self.rules.reduction.reduction_method is not None or self.points is not None:
                what = "`reduction_method`" if self.points is None else "A `ParamSpace`"
                raise TpuMagicError(f"{what} works only on a grid. Remove it, or remove `search`.")
        elif self.points is None:
            check_grid(self.space, self.rules.limits)
        if self.rules.prune is not None:
            check_pruner(self.rules.prune)

    def run(self, experiment: Path, name: str, fresh: bool) -> ScanResult:
        backend = choose_backend()
        # With workers the devices are theirs, so this process stays unconnected.
        device = "Ray workers" if self._is_parallel else describe_devices(connect())
        identity = resuming.Identity(self.setup.model, self.data, self._settings())
        path = resuming.choose_run(experiment, name, identity, self.seed, fresh)
        resuming.warn_if_ephemeral(path)
        with storage.writing(path) as writer:
            loop = self._loop(writer, device, backend)
            share, seed = self.data.val_split, writer.run.header.seed
            splits = Splits(self.data, [split_rows(self.data.rows, share, seed)] if share else [])
            try:
                loop.run(partial(self._runner, splits))
            finally:
                identity.record_mutated_globals(writer)
        x, y = (None, None) if is_stream(self.data.x) else (self.data.x, self.data.y)
        live = LiveParts(x, y, identity.definitions, loop.custom_objects, splits)
        trials = [loop.trials[position] for position in sorted(loop.trials)]
        return ScanResult(writer.run, loop.session, trials, loop.explorer, live)

    @property
    def _is_parallel(self) -> bool:
        return self.workers is not None or self.cluster is not None

    def _settings(self) -> dict[str, Any]:
        """The options that change what a trial gives, under their names for the user."""
        setup = self.setup
        return {
            "the parameters' names": sorted(self.space.dimensions),
            "the seed": self.seed,
            "the option val_split": self.data.val_split,
            "the epoch to keep": (setup.metric, setup.direction)
            if setup.keep == "best"
            else "last",
            "the saving of models": self.rules.save_models,
            "the dtype policy": setup.dtype_policy,
        }

    def _loop(self, writer: RunWriter, device: str, backend: str) -> TrialLoop:
        rules = self.rules
        inheritance = resuming.inherit(
            writer.run, self.space, rules.limits, retry=self.retry, prunes=self.setup.prunes
        )
        searcher = self._searcher(writer, inheritance.known)
        session = Session(
            params=self.space.given,
            metric=rules.objective.metric,
            direction=None if rules.objective.is_guess else rules.objective.direction,
            device=device,
            backend=backend,
            grid_size=self.space.size,
            planned=len(inheritance.known) + searcher.remaining,
            details=self._details(len(inheritance.reused)),
            left_out=inheritance.left_out,
        )
        loop = TrialLoop(writer, session, inheritance, searcher, rules)
        if reused := len(inheritance.reused):
            left = loop.session.planned - reused
            is_held_back = not left and rules.limits.sample and reused != self.space.size
            more = "Raise the limit for more, or pass" if is_held_back else "Pass"
            notify(
                f"Reusing {counted(reused, 'finished trial')} from {writer.run.path}, with "
                f"{left:,} left to run. {more} `fresh=True` to start over."
            )
        if inheritance.left_out:
            notify(
                f"The result leaves out {counted(len(inheritance.left_out), 'stored trial')} that "
                "the parameters no longer include. Nothing is deleted."
            )
        return loop

    def _searcher(self, writer: RunWriter, known: list[storage.TrialRecord]) -> Searcher:
        space, rules = self.space, self.rules
        if self.search != "grid":
            seed = writer.run.header.seed
            return OptunaSearch(self.search, space, rules.limits, rules.objective, known, seed)
        if self.points is None:
            plan = plan_grid(space, rules.limits, writer)
        else:
            plan = plan_of_points(space, self.points)
        return GridSearch(space, plan, known, rules.reduction, writer)

    def _details(self, reused: int) -> dict[str, Any]:
        details = {
            "reused": reused,
            "search": self.search,
            "prune": self.rules.prune,
            "random_method": self.rules.limits.random_method,
            **vars(self.rules.reduction),
        }
        plain = (type(None), str, int, float)
        details = {k: v if isinstance(v, plain) else label(v) for k, v in details.items()}
        return details | {"x_shape": shape_of(self.data.x), "y_shape": shape_of(self.data.y)}

    @contextmanager
    def _runner(self, splits: Splits, listener: Listener) -> Iterator[Runner]:
        setup = replace(self.setup, splits=splits)
        if self._is_parallel:
            from tpu_magic.scanning.trials.parallel import start_workers

            with start_workers(setup, listener, self.workers, self.cluster) as runner:
                yield runner
        else:
            from tpu_magic.scanning.trials.evaluating import LocalRunner

            runtime = connect()
            with runtime.scope():
                yield LocalRunner(setup, listener, describe_devices(runtime))
