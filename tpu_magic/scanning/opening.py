"""How a scan opens: the session that it stores, and what it says of the stored trials."""

from pathlib import Path

from tpu_magic.common.notices import inform, notify
from tpu_magic.common.words import counted
from tpu_magic.data.splits import ScanData, shape_of
from tpu_magic.scanning.rules import Rules
from tpu_magic.scanning.searching import Search
from tpu_magic.storage import Session, StoredRun
from tpu_magic.storage.values import label


def session_of(
    run: StoredRun,
    data: ScanData,
    search: Search,
    rules: Rules,
    *,
    device: str,
    backend: str,
    ignored: list[str],
) -> Session:
    space, plan = search.space, search.plan
    details = {
        "reused": len(plan.reused),
        "search": rules.search,
        "prune": rules.prune,
        "random_method": rules.limits.random_method,
        **vars(rules.reduction),
    }
    plain = (type(None), str, int, float)
    details = {k: v if isinstance(v, plain) else label(v) for k, v in details.items()}
    earlier = run.session.details if run.session and plan.reused else {}
    details |= {"x_shape": shape_of(data.x), "y_shape": shape_of(data.y)}
    return Session(
        params=space.given,
        metric=rules.objective.metric,
        direction=None if rules.objective.is_guess else rules.objective.direction,
        device=device,
        backend=backend,
        grid_size=space.size,
        planned=len(plan.points) + (0 if search.is_open_ended else search.searcher.remaining),
        details=details | {"together": earlier.get("together", 1)},
        left_out=plan.left_out,
        branches=[branch.given for branch in space.branches] if space.is_list else [],
        ignored=ignored,
    )


def say_what_is_reused(run: Path, search: Search, rules: Rules) -> None:
    plan = search.plan
    if reused := len(plan.reused):
        left = "more" if search.is_open_ended else f"{search.unrun:,} left"
        is_held_back = not search.unrun and rules.limits.sample
        more = "Pass"
        if is_held_back and reused != search.space.size:
            more = "Raise the limit for more, or pass"
        inform(
            f"Reusing {counted(reused, 'finished trial')} from {run}, with {left} to run. "
            f"{more} `fresh=True` to start over."
        )
    if kept := sum(len(pending.evaluations) for pending in plan.pending):
        inform(f"Reusing {counted(kept, 'finished evaluation')} of the trials still to run.")
    if plan.lost_models:
        notify(
            f"{counted(plan.lost_models, 'stored trial')} will be trained again, because a "
            f"model's file in {run} is missing or empty. To save room, pass `keep_models`."
        )
    if plan.left_out:
        inform(
            f"The result leaves out {counted(len(plan.left_out), 'stored trial')} that "
            "the parameters no longer include. Nothing is deleted."
        )
