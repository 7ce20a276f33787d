"""The static summary and leaderboard, as text and as HTML that needs no script or style sheet."""

from html import escape

from tpu_magic.common.words import counted
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.labels import score_text, span_text

_LEADERS = 10
_WIDEST_CELL = 40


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
    return one_line(f"{'highest' if board.maximizes else 'lowest'} {board.heading.metric} wins")


def progress(board: Board) -> str:
    done, planned = len(board.rows), board.heading.planned
    total = (
        counted(done, "trial") if planned is None else f"{done:,} of {counted(planned, 'trial')}"
    )
    parts = [f"{total} done"]
    for status in ("failed", "diverged", "pruned"):
        if board.statuses[status]:
            parts.append(f"{board.statuses[status]:,} {status}")
    if (left := board.seconds_left()) is not None:
        parts.append(f"{span_text(left)} left")
    return ", ".join(parts)


def best(board: Board) -> str:
    for row in board.leaders(1):
        return f"best {board.heading.metric} {score_text(board.score(row))} (trial {row.number})"
    return ""


def opening(board: Board) -> str:
    return ": ".join(filter(None, [title(board), plan(board)]))


def standing(board: Board) -> str:
    return "; ".join(filter(None, [progress(board), best(board)]))


def as_bundle(board: Board, css_class: str = "") -> dict[str, str]:
    return {"text/plain": as_text(board), "text/html": as_html(board, css_class)}


def as_text(board: Board) -> str:
    return f"{opening(board)}\n{outcome_text(board)}"


def outcome_text(board: Board) -> str:
    """All of the summary but its first line."""
    table = _leaderboard(board)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, cells, widths)) for cells in table]
    return "\n".join([*_facts(board), *lines, *_footnotes(board)])


def as_html(board: Board, css_class: str = "") -> str:
    name = f"<b>{escape(title(board))}</b>"
    facts = map(escape, filter(None, [plan(board), *_facts(board)]))
    parts = [f"<p>{'<br>'.join([name, *facts])}</p>"]
    if table := _leaderboard(board):
        head = _html_row(table[0], "th")
        body = "".join(_html_row(cells, "td") for cells in table[1:])
        parts.append(f'<table class="dataframe"><thead>{head}</thead><tbody>{body}</tbody></table>')
    parts += [f"<p>{escape(line)}</p>" for line in _footnotes(board)]
    # The two "ignore" classes stop MathJax from reading a user's dollar signs as formulas.
    classes = f"tpu-magic-summary tex2jax_ignore mathjax_ignore {css_class}".strip()
    return f'<div class="{classes}">{"".join(parts)}</div>'


def _facts(board: Board) -> list[str]:
    lines = [standing(board)]
    if board.compile_seconds or board.train_seconds:
        compiling, training = span_text(board.compile_seconds), span_text(board.train_seconds)
        lines.append(f"compile time {compiling}, training time {training}")
    return [*lines, *filter(None, [one_line(board.heading.note)])]


def _leaderboard(board: Board) -> list[list[str]]:
    """A header and the best rows, or nothing while no trial has a score."""
    leaders = board.leaders(_LEADERS)
    if not leaders:
        return []
    metric = board.heading.metric or ""
    validation = [name for name in leaders[0].metrics if name.startswith("val_") and name != metric]
    metrics, params = [metric, *validation], board.varying_params()
    table = [["trial", *metrics, *params]]
    for row in leaders:
        scores = [score_text(row.metrics[name]) if name in row.metrics else "" for name in metrics]
        levels = board.levels[row.number]
        values = [levels[name].label if name in levels else "" for name in params]
        table.append([str(row.number), *scores, *values])
    return [[one_line(cell, _WIDEST_CELL) for cell in cells] for cells in table]


def _footnotes(board: Board) -> list[str]:
    lines = []
    if constants := board.constant_params():
        pairs = (one_line(f"{name}={text}", 2 * _WIDEST_CELL) for name, text in constants.items())
        lines.append(f"in every trial: {', '.join(pairs)}")
    if board.statuses["failed"]:
        first = next(row for row in board.rows.values() if row.status == "failed")
        lines.append(f"trial {first.number} failed: {one_line(first.error or 'no message', 200)}")
    if board.heading.path:
        lines.append(one_line(f"saved in {board.heading.path}"))
    return lines


def one_line(text: str, width: int = 400) -> str:
    """Text that can neither break a table's row nor steer a terminal."""
    text = "".join(character if character.isprintable() else " " for character in text[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


def _html_row(cells: list[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
