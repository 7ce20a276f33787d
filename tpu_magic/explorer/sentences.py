"""The sentences about a scan that every view shares."""

import heapq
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
    rule = f"{'highest' if board.maximizes else 'lowest'} {board.heading.metric} wins"
    constraints = " and ".join(map(str, board.heading.constraints))
    return one_line(f"{rule} if {constraints}" if constraints else rule)


def progress(board: Board) -> str:
    done, planned = len(board.rows), board.heading.planned
    total = (
        counted(done, "trial") if planned is None else f"{done:,} of {counted(planned, 'trial')}"
    )
    parts = [f"{total} done"]
    for status in ("failed", "diverged", "pruned"):
        if board.statuses[status]:
            parts.append(f"{board.statuses[status]:,} {status}")
    if board.unscored:
        parts.append(f"{board.unscored:,} without a score")
    if not board.finished:
        parts.append(activity(board))
    if (left := board.seconds_left()) is not None:
        parts.append(f"{span_text(left)} left")
    return ", ".join(parts)


def activity(board: Board) -> str:
    phase, now = board.heading.phase, board.progress.activity
    if now is None:
        return phase or "starting"
    return (
        phase if phase and now is Activity.TRAINING else ", ".join(filter(None, [phase, now.value]))
    )


def best(board: Board) -> str:
    """Nothing where the confirmation names the winner."""
    metric, leaders = board.heading.metric, board.leaders(1)
    if not (metric and leaders) or board.confirmation:
        return ""
    score = score_text(board.score(leaders[0]), board.digits()[metric])
    return one_line(f"best {metric} {score} (trial {leaders[0].number})")


def opening(board: Board) -> str:
    return ": ".join(filter(None, [title(board), plan(board)]))


def standing(board: Board) -> str:
    return "; ".join(filter(None, [progress(board), best(board)]))


def times(board: Board) -> str:
    if not (board.compile_seconds or board.train_seconds):
        return ""
    compiling, training = span_text(board.compile_seconds), span_text(board.train_seconds)
    return f"compile time {compiling}, training time {training}"


def date(board: Board) -> str:
    """It tells a summary that an old page has kept from that of the scan that is running."""
    if not (board.finished and board.last_ended):
        return ""
    return f"last trial ended at {moment_text(datetime.fromisoformat(board.last_ended))}"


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
    errors = [(error, numbers) for error, numbers in board.failures.items() if numbers]
    errors.sort(key=lambda pair: -len(pair[1]))
    lines = [
        f"{_trials(numbers)} failed: {one_line(error, 200)}"
        for error, numbers in errors[:_MOST_ERRORS]
    ]
    if others := {number for _, numbers in errors[_MOST_ERRORS:] for number in numbers}:
        lines.append(f"{_trials(others)} failed in other ways: see the `error` column of `data`")
    for number, result in board.confirmation.failures.items() if board.confirmation else ():
        lines.append(f"trial {number} failed when run again: {one_line(str(result.error), 200)}")
    return lines


def _trials(numbers: set[int]) -> str:
    named = [str(number) for number in heapq.nsmallest(_MOST_NUMBERS, numbers)]
    if len(numbers) > len(named):
        named.append(f"{len(numbers) - len(named):,} more")
    return f"{'trial' if len(numbers) == 1 else 'trials'} {listed(named)}"
