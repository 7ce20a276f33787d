"""`scan`: from its checked options to its result."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec

from tpu_magic import storage
from tpu_magic.backends import choose_backend
from tpu_magic.common.arguments import refusing_unknown_options, takes_flags
from tpu_magic.common.notices import counted, inform, notify, saying_once
from tpu_magic.common.spellings import REPLACED_OPTIONS
from tpu_magic.connection import connect, describe_devices
from tpu_magic.data.arrays import is_stream
from tpu_magic.data.splits import Splits, shape_of
from tpu_magic.evaluation.interrupts import keeping_interrupts
from tpu_magic.evaluation.runner import Setup
from tpu_magic.identity import parts, resuming
from tpu_magic.identity.identity import Identity, Recorder
from tpu_magic.scanning.keeping import spared_by
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.plan import ResumePlan, Wish, wishes_of
from tpu_magic.scanning.result.scan_result import ScanResult
from tpu_magic.scanning.result.talos_interface import write_talos_files
from tpu_magic.scanning.searching import Search
from tpu_magic.scanning.trial_loop import Loop
from tpu_magic.scanning.view import SessionView
from tpu_magic.scanning.winner import settle_winner
from tpu_magic.storage import RunWriter, Session, StoredRun
from tpu_magic.storage.values import label

P = ParamSpec("P")
_FEWER_FULL_COLLECTIONS = 20


def _taking_the_arguments_of(
    options: Callable[P, Options],
) -> Callable[[Callable[[Options], ScanResult]], Callable[P, ScanResult]]:
    """So that each argument, with its type and its default, is written only once."""

    def decorate(function: Callable[[Options], ScanResult]) -> Callable[P, ScanResult]:
        signature = inspect.signature(options).replace(return_annotation=ScanResult)

        def public(*args: P.args, **kwargs: P.kwargs) -> ScanResult:
            signature.bind(*args, **kwargs)  # Its errors do not speak of `Options`.
            with saying_once():
                return function(options(*args, **kwargs))

        vars(public)["__signature__"] = signature
        return wraps(function)(public)

    return decorate


@takes_flags
@refusing_unknown_options(REPLACED_OPTIONS)
@_taking_the_arguments_of(Options)
def scan(options: Options) -> ScanResult:
    """Call `model(x_train, y_train, x_val, y_val, params)` for each trial, on every device.

    Each finished trial is stored in `directory/experiment_name`, and calling `scan` again runs
    only what is missing. The arguments up to `save_models` are those of `talos.Scan`. The rest:

    metric, direction: what ranks trials. By default "val_loss"; "min" or "max" is inferred.
        Where the scan cannot know which way is better, no trial wins until these say.
    keep: "best" gives each trial the weights and metrics of its best epoch, not its "last".
    retry: run failed trials again.
    fresh: start a new run even if one matches.
    search: "grid", "random", "tpe" or an Optuna sampler.
    prune: "halving", "median", "hyperband" or an Optuna pruner.
    fast: False trains with Keras's own step functions, a batch at a time.
    workers, cluster: run trials in parallel, on a local Ray or on the one at an address.
    ignore_changes: names of variables whose changes start no new run, or True for any change.
    cv, groups: a number of folds, a scikit-learn splitter, or pairs of row numbers.
    repeats: how often each fold runs, with different seeds.
    confirm: how many of the best trials run again on fresh seeds and splits, to name the winner.
    together: how many evaluations may train in one device call. 1 turns that off.
    start_with: points to try first, as a list of dicts or as an earlier result.
    keep_models: keep the model files of only that many best trials.
    refit: afterwards train the winner on all rows. `best_model()` then returns that model.
        None does so only if the winner's folds cannot be averaged.
    constraints: conditions on columns of `data` that a winner meets, as "val_recall >= 0.9".
    """
    wishes = wishes_of(options.start_with, options.space)
    choose_backend()
    settings = _settings(options)
    if not options.has_workers:  # With workers the devices are theirs.
        connect()
    choices = options.space.listed_values()
    identity = Identity(
        options.model, options.data, settings, options.ignore_changes, params=choices
    )
    source = options.sampler.source if options.sampler else options.model
    path = resuming.choose_run(
        options.experiment, options.experiment_name, identity, options.seed, options.fresh, source
    )
    with storage.writing(path) as writer, _seldom_collected():
        return _scan(options, wishes, writer, identity)


def _scan(
    options: Options, wishes: list[Wish], writer: RunWriter, identity: Identity
) -> ScanResult:
    run = writer.run
    run.name_bare_numbers(options.ranking.metric)
    options.note_bare_numbers(run.evaluations.values())
    splits = options.folds.splits(run.header.seed, confirms=bool(options.finalists))
    plan = ResumePlan(run, options, wishes, folds=max(1, len(splits.folds)))
    searcher = options.searcher(writer, plan.points, splits)
    session = _session(options, run, plan, identity.ignored)
    if plan.reused:
        identity.say_blind_spots()
        if plan.pending or searcher.remaining:
            resuming.say_if_device_differs(run, session)
    setup = _setup(options, plan, splits)
    view = SessionView(writer, session, plan.rows(searcher.remaining), plan.reused)
    planned = None if options.is_open_ended else session.planned
    view.explorer.update_heading(deadline=options.limits.deadline, planned=planned)
    with (
        Recorder(identity, writer, has_workers=options.has_workers) as recorder,
        Loop(options, setup, recorder, view) as loop,
    ):
        search = Search(plan, searcher, loop)
        _say_what_is_reused(options, run, plan, search.unrun)
        try:
            with view.showing(live=not options.disable_progress_bar), keeping_interrupts():
                search.run()
                settle_winner(search, loop)
        finally:
            write_talos_files(run, view.session)
    live = setup, identity.definitions, loop.keeper.custom_objects
    return ScanResult(run, view.session, run.shown_trials(), view.final_explorer(), *live)


@contextmanager
def _seldom_collected() -> Iterator[None]:
    """Tracing makes so many objects that Python would collect every few trials."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * _FEWER_FULL_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _setup(options: Options, plan: ResumePlan, splits: Splits) -> Setup:
    return Setup(
        model=options.model,
        splits=splits,
        metric=options.ranking.metric,
        direction=options.ranking.direction or "min",  # An option that reads it has required it.
        keep=options.keep,
        is_keep_asked=options.sampler is None,
        fast=options.fast,
        together=options.width,
        clear_session=options.clear_session,
        # Optuna's pruners judge a trial with folds only between them.
        prunes=options.prune == "halving" or (options.has_optuna_pruner and len(plan.places) == 1),
        choices=options.space.listed_values(),
    )


def _settings(options: Options) -> dict[str, Any]:
    """The options that change what a trial gives, under their names for the user."""
    ranking, keras = options.ranking, sys.modules.get("keras")
    kept_epoch = (ranking.metric, ranking.direction) if options.keep == "best" else "last"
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


def _session(options: Options, run: StoredRun, plan: ResumePlan, ignored: list[str]) -> Session:
    space, ranking = options.space, options.ranking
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
        metric=ranking.metric,
        direction=ranking.direction,
        device="Ray workers" if options.has_workers else describe_devices(connect()),
        device_kind=None if options.has_workers else connect().kind,
        backend=choose_backend(),
        grid_size=space.size,
        planned=len(plan.points),  # The search adds those that it will find.
        details=details | {"together": earlier.get("together", 1)},
        left_out=plan.left_out,
        branches=[branch.given for branch in space.branches] if space.is_list else [],
        ignored=ignored,
        distributions=space.distributions(),
        constraints=list(map(str, ranking.constraints)),
        confirm=options.finalists,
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
