"""One call of `scan`, from its checked arguments to its result."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tpu_magic import storage
from tpu_magic.backends import choose_backend
from tpu_magic.common.notices import inform
from tpu_magic.common.words import counted
from tpu_magic.connection import connect, describe_devices
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.splits import ScanData, Splits
from tpu_magic.evaluation.interrupts import keeping_interrupts
from tpu_magic.evaluation.runner import Listener, Runner, Setup
from tpu_magic.identity import resuming
from tpu_magic.identity.identity import Identity
from tpu_magic.scanning.confirming import Confirmer
from tpu_magic.scanning.dispatch import Dispatcher, dispatching, seed_of
from tpu_magic.scanning.keeping import ModelKeeper
from tpu_magic.scanning.loop import TrialLoop
from tpu_magic.scanning.opening import say_what_is_reused, session_of
from tpu_magic.scanning.result import LiveParts, ScanResult, write_talos_files
from tpu_magic.scanning.rules import Rules
from tpu_magic.scanning.searching import Search, SearchRequest
from tpu_magic.scanning.status import Status
from tpu_magic.scanning.stopping import TimeBudget
from tpu_magic.scanning.view import conclude, explorer_of, row_of
from tpu_magic.search.folds import Folds
from tpu_magic.search.space import Point
from tpu_magic.storage import RunWriter, Session, TrialRecord


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call of `scan`, with its arguments in order."""

    data: ScanData
    folds: Folds
    search: SearchRequest
    rules: Rules
    setup: Setup
    seed: int | None
    ignore_changes: Any
    workers: int | None
    cluster: str | None

    def run(self, experiment: Path, name: str, fresh: bool) -> ScanResult:
        backend, settings = choose_backend(), self._settings()
        # With workers the devices are theirs, so this process stays unconnected.
        device = "Ray workers" if self._is_parallel else describe_devices(connect())
        identity = Identity(
            self.setup.model,
            self.data,
            settings,
            self.ignore_changes,
            params=self.setup.choices,
        )
        path = resuming.choose_run(experiment, name, identity, self.seed, fresh)
        with storage.writing(path) as writer:
            identity.record_new_parts(writer)
            is_old = writer.run.header.rules < storage.RULES
            splits = self.folds.splits(
                writer.run.header.seed, confirms=bool(self.rules.confirm), shuffles_windows=is_old
            )
            search = self.search.open(writer, max(1, len(splits.folds)))
            if search.plan.reused:
                identity.say_blind_spots(writer.run.header)
                if search.unrun and not self._is_parallel:
                    resuming.say_if_device_differs(writer.run, device)
            session = session_of(
                writer.run,
                self.data,
                search,
                self.rules,
                device=device,
                backend=backend,
                ignored=identity.ignored,
            )
            prunes = self.setup.prunes and len(search.places) == 1  # Or else between folds.
            setup = replace(self.setup, splits=splits, fill_batches=is_old, prunes=prunes)
            try:
                return self._scan(writer, session, search, setup, identity.definitions)
            finally:
                identity.record_mutated_globals(writer)

    def _scan(
        self,
        writer: RunWriter,
        session: Session,
        search: Search,
        setup: Setup,
        definitions: dict[str, Any],
    ) -> ScanResult:
        rules, run, rows = self.rules, writer.run, search.rows()
        status = Status(
            writer,
            session,
            [row_of(rows[trial.number], trial, run) for trial in search.plan.reused],
            deadline=rules.limits.deadline,
            is_open_ended=search.is_open_ended,
            is_shown=rules.show,
        )
        keeper = ModelKeeper(writer, rules.keep_models, rules.confirm)
        budget = TimeBudget(rules.limits.deadline, rules.confirm)
        with dispatching(run, partial(self._runner, setup, status)) as dispatcher:
            loop = TrialLoop(writer, status, keeper, budget, dispatcher, search, rules)
            loop.take_in_stored()
            say_what_is_reused(run.path, search, rules)
            with self._showing(writer, status, loop), keeping_interrupts():
                loop.run()
                self._conclude(writer, status, loop, dispatcher, budget, setup.splits)
                keeper.conclude(
                    loop.objective, run.confirmation.ranking if run.confirmation else ()
                )
        trials = loop.in_order()
        explorer = status.explorer
        if max(loop.trials, default=0) >= len(trials) > 0:  # Rows were kept free for no trial.
            explorer = explorer_of(run, status.session, trials)
            status.explorer.give_way_to(explorer)
        x, y = (None, None) if is_stream(self.data.x) else (self.data.x, self.data.y)
        live = LiveParts(
            x,
            y,
            definitions,
            keeper.custom_objects,
            setup.splits,
            model=setup.model,
            seed_of=partial(_seed_of, run),
        )
        return ScanResult(run, status.session, trials, explorer, live)

    def _conclude(
        self,
        writer: RunWriter,
        status: Status,
        loop: TrialLoop,
        dispatcher: Dispatcher,
        budget: TimeBudget,
        splits: Splits,
    ) -> None:
        confirmation = None
        if finalists := loop.best(self.rules.confirm):
            retry = self.rules.retry
            confirmer = Confirmer(writer, status, finalists, loop.objective, splits, retry=retry)
            confirmation = confirmer.run(dispatcher, budget)
        if runner := dispatcher.runner:
            status.add_detail("together", max(runner.together, status.session.details["together"]))
            if runner.note:
                status.remark(runner.note)
        if not loop.unrun and not budget.has_passed():
            dispatcher.forget_progress()
        if confirmation:  # Last, because it belongs to the session before it.
            writer.add(confirmation)
        conclude(status.explorer, writer.run, status.session, loop.in_order())

    @contextmanager
    def _showing(self, writer: RunWriter, status: Status, loop: TrialLoop) -> Iterator[None]:
        try:
            status.show()
            yield
        except KeyboardInterrupt:
            status.explorer.update_heading(interrupted=True)
            inform(
                f"Interrupted, with {counted(len(loop.trials), 'finished trial')} kept. Run the "
                "cell again to go on, or open them with "
                f"`import tpu_magic; tpu_magic.load({str(writer.run.path)!r})`."
            )
            raise
        finally:
            status.explorer.finish()
            write_talos_files(writer.run, status.session, loop.in_order())

    @property
    def _is_parallel(self) -> bool:
        return self.workers is not None or self.cluster is not None

    def _settings(self) -> dict[str, Any]:
        """The options that change what a trial gives, under their names for the user."""
        setup = self.setup
        kept_epoch = (setup.metric, setup.direction) if setup.keep == "best" else "last"
        settings = {
            # Of the first dict alone, so that adding another to a list keeps the run.
            "the parameters' names": sorted(self.search.space.branches[0].dimensions),
            "the seed": self.seed,
            "the option val_split": self.data.val_split,
            "the epoch to keep": kept_epoch,
            "the saving of models": self.rules.save_models,
            "the dtype policy": _dtype_policy(),
        }
        return settings | ({"the folds": self.folds.digest} if self.folds.digest else {})

    @contextmanager
    def _runner(self, setup: Setup, status: Status, listener: Listener) -> Iterator[Runner]:
        if self._is_parallel:
            from tpu_magic.evaluation.parallel import start_workers

            with start_workers(setup, listener, self.workers, self.cluster) as runner:
                status.update(device=runner.device)
                yield runner
        else:
            from tpu_magic.evaluation.together import open_together

            runtime = connect()
            device = describe_devices(runtime)
            with runtime.scope(), open_together(setup, listener, device) as runner:
                yield runner


def _seed_of(run: storage.StoredRun, trial: TrialRecord, fold: int, repeat: int) -> int:
    return seed_of(run, Point(trial.params, trial.keys), (fold, repeat))


def _dtype_policy() -> str:
    keras = sys.modules.get("keras")
    return "float32" if keras is None else keras.config.dtype_policy().name
