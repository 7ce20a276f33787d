"""A scan in words: the sentences that every view shares, and the summary as text and as HTML."""

import math
import re
from collections import Counter, defaultdict
from datetime import datetime
from html import escape

from tpu_magic.common.activity import Activity
from tpu_magic.common.notices import counted, listed
from tpu_magic.explorer import assets
from tpu_magic.explorer.board import Board, Finalists, Row
from tpu_magic.explorer.labels import moment_text, one_line, params_source, score_text, span_text

_MOST_ERRORS = 5
_MOST_NUMBERS = 5
_WIDEST_CELL = 40
_LONGEST_LINE = 2000


def as_bundle(board: Board, css_class: str = "") -> dict[str, str]:
    return {"text/plain": as_text(board), "text/html": as_html(board, css_class)}


def as_text(board: Board) -> str:
    return f"{opening(board)}\n{outcome_text(board)}"


def outcome_text(board: Board) -> str:
    """All of the summary but its first line."""
    table = _leaderboard(board)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, cells, widths)).rstrip() for cells in table]
    above = [standing(board), _times(board), _caution(board), *board.heading.remarks]
    advice = [f"advice ({kind}): {message}" for kind, _, message in board.advice.findings]
    texts = [*above, *lines, *_footnotes(board), _verdict(board), *advice]
    return "\n".join(one_line(text, _LONGEST_LINE) for text in texts if text)


def as_html(board: Board, css_class: str = "") -> str:
    facts = [plan(board), _times(board), date(board), *board.heading.remarks]
    parts = [
        f"<style>{assets.read('summary.css')}</style>",
        _paragraph("title", [title(board)]),
        _paragraph("standing", [standing(board)]),
        _paragraph("quiet", facts),
        _paragraph("caution", [_caution(board)]),
        _paragraph("verdict", [_verdict(board)]),
        _table_html(_leaderboard(board)),
        _advice_html(board),
        _paragraph("quiet", _footnotes(board)),
    ]
    # The two "ignore" classes stop MathJax from reading a user's dollar signs as formulas.
    classes = f"tpu-magic-summary tex2jax_ignore mathjax_ignore {css_class}".strip()
    return f'<div class="{classes}">{"".join(parts)}</div>'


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
    heading = board.heading
    if not heading.direction:
        return ""
    rule = f"{'highest' if heading.direction == 'max' else 'lowest'} {heading.metric} wins"
    constraints = " and ".join(map(str, heading.constraints))
    return one_line(f"{rule} if {constraints}" if constraints else rule)


def progress(board: Board) -> str:
    done, planned = len(board.rows), board.heading.planned
    parts = [f"{counted(done, 'trial')} done"]
    if planned is not None:
        parts = [f"{done:,} of {counted(planned, 'trial')} done"]
    statuses = Counter(row.status for row in board.rows.values())
    for status in ("failed", "diverged", "pruned"):
        if statuses[status]:
            parts.append(f"{statuses[status]:,} {status}")
    scored = sum(row.status == "completed" for row in board.scores.evidence)
    if unscored := statuses["completed"] - scored:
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
    if not scores.leaders or board.confirmation:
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


def _times(board: Board) -> str:
    compiling, training = board.seconds_spent()
    if not (compiling or training):
        return ""
    return f"compile time {span_text(compiling)}, training time {span_text(training)}"


def _caution(board: Board) -> str:
    if board.finished:
        return ending(board)
    # A page that was reloaded, or saved early, keeps this text while the scan goes on.
    return (
        f"Not final: this is how the scan stood at {moment_text(datetime.now())}. "
        "If it stands still, display the result or run the cell again."
    )


def _verdict(board: Board) -> str:
    return board.confirmation.summary if board.confirmation else ""


def _leaderboard(board: Board) -> list[list[str]]:
    """A header and the best rows, or nothing while no trial has a score."""
    metric, leaders, digits = board.heading.metric, board.scores.leaders, board.scores.digits
    if not leaders:
        return []
    validation = [name for name in leaders[0].metrics if name.startswith("val_") and name != metric]

    def score(row: Row, name: str) -> str:
        text = score_text(row.metrics[name], digits[name]) if name in row.metrics else ""
        spread = row.spread.get(name, math.nan) if name == metric else math.nan
        return f"{text} ± {float(f'{spread:.2g}'):g}" if math.isfinite(spread) else text

    columns = [["trial", *(str(row.number) for row in leaders)]]
    if table := board.confirmation:
        name = "confirmed (95%)" if table.confirms else "run again (95%)"
        columns.append([name, *(_interval(table, row, digits[metric]) for row in leaders)])
    columns += [[name, *(score(row, name) for row in leaders)] for name in [metric, *validation]]
    for name in board.varying_params():
        levels = [board.levels[row.number].get(name) for row in leaders]
        columns.append([name, *(level.label if level else "" for level in levels)])
    return [[one_line(cell, _WIDEST_CELL) for cell in row] for row in zip(*columns, strict=True)]


def _interval(table: Finalists, row: Row, digits: int) -> str:
    if row.number not in table.ranking:
        return "failed" if row.number in table.numbers else ""
    place = table.numbers.index(row.number)
    mean, low, high = table.mean[place], table.low[place], table.high[place]
    ends = f" ({score_text(low, digits)} to {score_text(high, digits)})"
    return score_text(mean, digits) + (ends if math.isfinite(high - low) else "")


def _footnotes(board: Board) -> list[str]:
    varying = board.varying_params()
    constants = [
        one_line(f"{name}={min(levels.labels)}", 2 * _WIDEST_CELL)
        for name, levels in board.params.items()
        if name not in varying
    ]
    shared, path = ", ".join(constants), board.heading.path
    return [shared and f"in every trial: {shared}", *_failures(board), path and f"saved in {path}"]


def _failures(board: Board) -> list[str]:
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


def _paragraph(kind: str, lines: list[str]) -> str:
    text = "<br>".join(map(_with_code, filter(None, lines)))
    return text and f'<p class="tms-{kind}">{text}</p>'


def _with_code(sentence: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(one_line(sentence, _LONGEST_LINE)))


def _table_html(table: list[list[str]]) -> str:
    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    if not table:
        return ""
    head = line(table[0], "th").replace("_", "_<wbr>")
    body = "".join(line(cells, "td") for cells in table[1:])
    return (
        '<div class="tms-scroller"><table class="dataframe">'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _advice_html(board: Board) -> str:
    if not (findings := board.advice.findings):
        return ""
    items = [f"<li><b>{escape(kind)}</b> {_with_code(text)}</li>" for kind, _, text in findings]
    advice = f'<ul class="tms-advice">{"".join(items)}</ul>'
    if not board.advice.next_params:
        return advice
    text = escape(params_source(board.advice.next_params, []))
    return f"{advice}<details><summary>next_params</summary><pre>{text}</pre></details>"
