"""One call of `scan`, from its checked options to its result."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tpu_magic import storage
from tpu_magic.backends import choose_backend
from tpu_magic.common.notices import inform, notify
from tpu_magic.common.words import counted
from tpu_magic.connection import connect, describe_devices
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.splits import Splits, shape_of
from tpu_magic.evaluation.interrupts import keeping_interrupts
from tpu_magic.evaluation.runner import Listener, Runner, Setup
from tpu_magic.identity import parts, resuming
from tpu_magic.identity.identity import Identity
from tpu_magic.identity.recording import Recorder
from tpu_magic.scanning.keeping import ModelKeeper, spared_by
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.result import LiveParts, ScanResult, write_talos_files
from tpu_magic.scanning.searching import Search
from tpu_magic.scanning.stopping import TimeBudget
from tpu_magic.scanning.trial_loop import Loop
from tpu_magic.scanning.view import SessionView, conclude, explorer_of, row_of
from tpu_magic.scanning.winner import confirm, refit
from tpu_magic.search.confirmation import caveat_of, ranking_of
from tpu_magic.search.plan import ResumePlan
from tpu_magic.search.seams import Searcher
from tpu_magic.storage import RunWriter, Session, StoredRun
from tpu_magic.storage.naming import label

_FEWER_FULL_COLLECTIONS = 20


def run_scan(options: Options) -> ScanResult:
    backend, settings = choose_backend(), _settings(options)
    # With workers the devices are theirs, so this process stays unconnected.
    device = "Ray workers" if options.has_workers else describe_devices(connect())
    choices = options.space.listed_values()
    identity = Identity(
        options.model, options.data, settings, options.ignore_changes, params=choices
    )
    source = options.sampler.source if options.sampler else options.model
    path = resuming.choose_run(
        options.experiment, options.experiment_name, identity, options.seed, options.fresh, source
    )
    with storage.writing(path) as writer, _seldom_collected():
        run = writer.run
        run.name_bare_numbers(options.objective.metric)
        options = replace(options, objective=options.objective.given(run.evaluations.values()))
        splits = options.folds.splits(run.header.seed, confirms=bool(options.confirm))
        plan = options.plan(run, folds=max(1, len(splits.folds)))
        searcher = options.searcher(writer, plan.points, splits)
        if plan.reused:
            identity.say_blind_spots()
            if (plan.pending or searcher.remaining) and not options.has_workers:
                resuming.say_if_device_differs(run, device)
        session = _session(options, run, plan, searcher, device, backend, identity.ignored)
        with Recorder(identity, writer, has_workers=options.has_workers) as recorder:
            return _scan(options, writer, session, plan, searcher, splits, recorder)


def _scan(
    options: Options,
    writer: RunWriter,
    session: Session,
    plan: ResumePlan,
    searcher: Searcher,
    splits: Splits,
    recorder: Recorder,
) -> ScanResult:
    run, rows = writer.run, plan.rows(searcher.remaining)
    view = SessionView(
        writer,
        session,
        [row_of(rows[trial.number], trial) for trial in plan.reused],
        deadline=options.limits.deadline,
        is_open_ended=options.is_open_ended,
        is_shown=options.show,
    )
    keeper = ModelKeeper(writer, session)
    budget = TimeBudget(options.limits.deadline, options.confirm, refits=options.refit is True)
    open_runner = partial(_runner, options, _setup(options, run, plan, splits), view)
    with Loop(writer, recorder, view, keeper, budget, open_runner) as loop:
        search = Search(options, plan, searcher, loop)
        _say_what_is_reused(options, run, plan, search.unrun)
        with _showing(run, view), keeping_interrupts():
            search.run()
            _conclude(options, search, loop, splits)
    trials, explorer = run.shown_trials(), view.explorer
    # A row may have been kept free for a trial that never came.
    if any(search.rows[trial.number] >= len(trials) for trial in trials):
        explorer = explorer_of(run, view.session, trials)
        view.explorer.give_way_to(explorer)
    data = options.data
    x, y = (None, None) if is_stream(data.x) else (data.x, data.y)
    definitions = recorder.identity.definitions
    live = LiveParts(x, y, definitions, keeper.custom_objects, splits, options.model)
    return ScanResult(run, view.session, trials, explorer, live)


def _conclude(options: Options, search: Search, loop: Loop, splits: Splits) -> None:
    run, view, rows = loop.run, loop.view, search.rows
    if finalists := search.ranking.contenders(search.trials.values())[: options.confirm]:
        confirm(loop, finalists, rows, search.ranking, splits, retry=options.retry)
    search.restore_models()
    ranking = ranking_of(run)
    if options.refit is not False:
        for winner in ranking.contenders(search.trials.values())[:1]:
            refit(loop, winner, rows[winner.number], asked=options.refit is True)
    if runner := loop.runner:
        view.add_detail("together", max(runner.together, view.session.details["together"]))
        has_trained = any(trial.train_seconds for trial in search.trials.values())
        could_gain = has_trained and options.fast and view.session.backend == "jax"
        if note := (search.note if could_gain else "") or runner.note:
            view.remark(note)
    if not search.unrun and not loop.budget.has_passed():
        loop.forget_progress()
    if not finalists and (caveat := caveat_of(run, ranking)):
        view.say_unless_shown(caveat)
    conclude(view.explorer, run, view.session, run.shown_trials())
    loop.keeper.conclude(ranking)


@contextmanager
def _seldom_collected() -> Iterator[None]:
    """Tracing makes so many objects that Python would collect every few trials."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * _FEWER_FULL_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@contextmanager
def _showing(run: StoredRun, view: SessionView) -> Iterator[None]:
    try:
        view.show()
        yield
    except KeyboardInterrupt:
        view.explorer.update_heading(interrupted=True)
        inform(
            f"Interrupted, with {counted(len(run.shown_trials()), 'finished trial')} kept. Run the "
            "cell again to go on, or open them with "
            f"`import tpu_magic; tpu_magic.load({str(run.path)!r})`."
        )
        raise
    except Exception as error:
        view.note_error(error)
        raise
    finally:
        view.explorer.finish()
        write_talos_files(run, view.session, run.shown_trials())


@contextmanager
def _runner(
    options: Options, setup: Setup, view: SessionView, listener: Listener
) -> Iterator[Runner]:
    if options.has_workers:
        from tpu_magic.evaluation.parallel import start_workers

        with start_workers(setup, listener, options.workers, options.cluster) as runner:
            view.update(device=runner.device)
            yield runner
    else:
        from tpu_magic.evaluation.together import open_together

        runtime = connect()
        with runtime.scope(), open_together(setup, listener, describe_devices(runtime)) as runner:
            yield runner


def _setup(options: Options, run: StoredRun, plan: ResumePlan, splits: Splits) -> Setup:
    return Setup(
        model=options.model,
        splits=splits,
        metric=options.objective.metric,
        direction=options.objective.direction or "min",  # An option that reads it has required it.
        keep=options.keep,
        is_keep_asked=options.sampler is None,
        fast=options.fast,
        together=options.together,
        clear_session=options.clear_session,
        # Optuna's pruners judge a trial with folds only between them.
        prunes=options.prune == "halving" or (options.prune is not None and len(plan.places) == 1),
        choices=options.space.listed_values(),
    )


def _settings(options: Options) -> dict[str, Any]:
    """The options that change what a trial gives, under their names for the user."""
    objective, keras = options.objective, sys.modules.get("keras")
    kept_epoch = (objective.metric, objective.direction) if options.keep == "best" else "last"
    # The first dict's alone, so that adding another to a list keeps the run.
    names = {"the parameters' names": sorted(options.space.branches[0].dimensions)}
    settings = {
        **(options.sampler.settings if options.sampler else names),
        "the seed": options.seed,
        parts.VAL_SPLIT: options.data.val_split,
        "the epoch to keep": kept_epoch,
        "the saving of models": options.save_models,
        "the dtype policy": "float32" if keras is None else keras.config.dtype_policy().name,
    }
    return settings | ({parts.FOLDS: options.folds.digest} if options.folds.digest else {})


def _session(
    options: Options,
    run: StoredRun,
    plan: ResumePlan,
    searcher: Searcher,
    device: str,
    backend: str,
    ignored: list[str],
) -> Session:
    space, objective = options.space, options.objective
    details = {
        "reused": len(plan.reused),
        "search": options.sampler.name if options.sampler else options.search,
        "prune": options.prune,
        "random_method": options.limits.random_method,
        **vars(options.reduction),
    }
    plain = (type(None), str, int, float)
    details = {k: v if isinstance(v, plain) else label(v) for k, v in details.items()}
    details |= {"x_shape": shape_of(options.data.x), "y_shape": shape_of(options.data.y)}
    if is_stream(options.data.x_val):
        details["x_val_is_stream"] = True
    earlier = run.session.details if run.session and plan.reused else {}
    session = Session(
        params=space.given,
        metric=objective.metric,
        direction=objective.direction,
        device=device,
        backend=backend,
        grid_size=space.size,
        planned=len(plan.points) + (0 if options.is_open_ended else searcher.remaining),
        details=details | {"together": earlier.get("together", 1)},
        left_out=plan.left_out,
        branches=[branch.given for branch in space.branches] if space.is_list else [],
        ignored=ignored,
        distributions=space.distributions(),
        constraints=list(map(str, objective.constraints)),
        confirm=options.confirm,
        keep_models=options.keep_models,
    )
    return replace(session, spared=spared_by(session, run))


def _say_what_is_reused(options: Options, run: StoredRun, plan: ResumePlan, unrun: int) -> None:
    if reused := len(plan.reused):
        left = "more" if options.is_open_ended else f"{unrun:,} left"
        is_held_back = not unrun and options.limits.sample and reused != options.space.size
        more = "Raise the limit for more, or pass" if is_held_back else "Pass"
        inform(
            f"Reusing {counted(reused, 'finished trial')} from {run.path}, with {left} to run. "
            f"{more} `fresh=True` to start over."
        )
    if kept := sum(len(pending.evaluations) for pending in plan.pending):
        inform(f"Reusing {counted(kept, 'finished evaluation')} of the trials still to run.")
    if plan.lost_models:
        notify(
            f"{counted(plan.lost_models, 'stored trial')} will be trained again, because a "
            f"model's file in {run.path} is missing or damaged. To save room, pass `keep_models`."
        )
    if plan.left_out:
        inform(
            f"The result leaves out {counted(len(plan.left_out), 'stored trial')} that "
            "the parameters no longer include. Nothing is deleted."
        )
