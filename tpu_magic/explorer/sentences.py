"""The sentences about a scan that every view shares."""

from collections import Counter, defaultdict
from datetime import datetime

from tpu_magic.common.activity import Activity
from tpu_magic.common.words import counted, listed
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.labels import moment_text, one_line, score_text, span_text

_MOST_ERRORS = 5
_MOST_NUMBERS = 5


def title(board: Board) -> str:
    heading = board.heading
    place = ", ".join(filter(None, [heading.device, heading.backend]))
    return one_line(f"{heading.name} on {place}" if place else heading.name)


def plan(board: Board) -> str:
    """What will run and what counts as best: said first, so that a small sample is no surprise."""
    return "; ".join(filter(None, [extent(board), goal(board)]))


def extent(board: Board) -> str:
    heading = board.heading
    parts = []
    if heading.grid_size is not None:
        parts.append(f"{counted(heading.grid_size, 'combination')} in the grid")
    if heading.planned is not None:
        parts.append(f"{counted(heading.planned, 'trial')} planned")
    if heading.reused:
        parts.append(f"{heading.reused:,} reused")
    return ", ".join(parts)


def goal(board: Board) -> str:
    if not (board.heading.metric and board.heading.direction):
        return ""
    rule = (
        f"{'highest' if board.heading.direction == 'max' else 'lowest'} {board.heading.metric} wins"
    )
    constraints = " and ".join(map(str, board.heading.constraints))
    return one_line(f"{rule} if {constraints}" if constraints else rule)


def progress(board: Board) -> str:
    done, planned = len(board.rows), board.heading.planned
    total = (
        counted(done, "trial") if planned is None else f"{done:,} of {counted(planned, 'trial')}"
    )
    parts = [f"{total} done"]
    statuses = Counter(row.status for row in board.rows.values())
    for status in ("failed", "diverged", "pruned"):
        if statuses[status]:
            parts.append(f"{statuses[status]:,} {status}")
    scored = sum(row.status == "completed" for row in board.scores.evidence)
    if board.heading.metric and (unscored := statuses["completed"] - scored):
        parts.append(f"{unscored:,} without a score")
    if not board.finished:
        parts.append(activity(board))
    if (left := board.seconds_left()) is not None:
        parts.append(f"{span_text(left)} left")
    return ", ".join(parts)


def activity(board: Board) -> str:
    phase, now = board.heading.phase, board.progress.activity
    if now is None:
        return phase or "starting"
    if phase and now is Activity.TRAINING:
        return phase
    return f"{phase}, {now.value}" if phase else now.value


def standing(board: Board) -> str:
    """The progress and the best score, unless the confirmation names the winner."""
    metric, scores = board.heading.metric, board.scores
    if not (metric and scores.leaders) or board.confirmation:
        return progress(board)
    best = scores.leaders[0]
    score = score_text(best.metrics[metric], scores.digits[metric])
    return one_line(f"{progress(board)}; best {metric} {score} (trial {best.number})")


def opening(board: Board) -> str:
    return ": ".join(filter(None, [title(board), plan(board)]))


def date(board: Board) -> str:
    """It tells a summary that an old page has kept from that of the scan that is running."""
    ended = max((row.ended or "" for row in board.rows.values()), default="")
    if not (board.finished and ended):
        return ""
    return f"last trial ended at {moment_text(datetime.fromisoformat(ended))}"


def ending(board: Board) -> str:
    """That the scan ended short of its plan, unless a remark says so already, with the reason."""
    heading = board.heading
    unrun = (heading.planned or 0) - len(board.rows)
    shortfall = f", with {counted(unrun, 'trial')} not run" if unrun > 0 else ""
    if heading.interrupted:
        return f"Interrupted{shortfall}."
    if not (board.finished and shortfall) or heading.stopped_by:
        return ""
    return f"Unfinished{shortfall}: the scan was interrupted, or is still running."


def failures(board: Board) -> list[str]:
    """A line for each different error, the commonest first."""
    by_error = defaultdict(list)
    for row in board.rows.values():
        if row.status == "failed":
            by_error[row.error or "no message"].append(row.number)
    errors = sorted(by_error.items(), key=lambda pair: -len(pair[1]))
    lines = [
        f"{_trials(numbers)} failed: {one_line(error, 200)}"
        for error, numbers in errors[:_MOST_ERRORS]
    ]
    if others := [number for _, numbers in errors[_MOST_ERRORS:] for number in numbers]:
        lines.append(f"{_trials(others)} failed in other ways: see the `error` column of `data`")
    for number, result in board.confirmation.failures.items() if board.confirmation else ():
        lines.append(f"trial {number} failed when run again: {one_line(str(result.error), 200)}")
    return lines


def _trials(numbers: list[int]) -> str:
    named = [str(number) for number in sorted(numbers)[:_MOST_NUMBERS]]
    if len(numbers) > len(named):
        named.append(f"{len(numbers) - len(named):,} more")
    return f"{'trial' if len(numbers) == 1 else 'trials'} {listed(named)}"
