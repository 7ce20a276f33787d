"""The static summary and leaderboard, as text and as HTML that needs no script."""

import math
import re
from datetime import datetime
from html import escape

from tpu_magic.explorer import assets, sentences
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.labels import moment_text, one_line, score_text, span_text
from tpu_magic.explorer.python_text import params_source
from tpu_magic.explorer.records import Finalists, Row

_WIDEST_CELL = 40
_LONGEST_SENTENCE = 1000


def as_bundle(board: Board, css_class: str = "") -> dict[str, str]:
    return {"text/plain": as_text(board), "text/html": as_html(board, css_class)}


def as_text(board: Board) -> str:
    return f"{sentences.opening(board)}\n{outcome_text(board)}"


def outcome_text(board: Board) -> str:
    """All of the summary but its first line."""
    table = _leaderboard(board)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, cells, widths)).rstrip() for cells in table]
    facts = [sentences.standing(board), _times(board), _caution(board), *_remarks(board)]
    advice = [f"advice ({kind}): {message}" for kind, message in _findings(board)]
    return "\n".join(filter(None, [*facts, *lines, *_footnotes(board), _verdict(board), *advice]))


def as_html(board: Board, css_class: str = "") -> str:
    facts = [sentences.plan(board), _times(board), sentences.date(board), *_remarks(board)]
    parts = [
        f"<style>{assets.read('summary.css')}</style>",
        _paragraph("title", [sentences.title(board)]),
        _paragraph("standing", [sentences.standing(board)]),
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


def _times(board: Board) -> str:
    compiling, training = board.seconds_spent()
    if not (compiling or training):
        return ""
    return f"compile time {span_text(compiling)}, training time {span_text(training)}"


def _caution(board: Board) -> str:
    if board.finished:
        return sentences.ending(board)
    # A page that was reloaded, or saved early, keeps this text while the scan goes on.
    return (
        f"Not final: this is how the scan stood at {moment_text(datetime.now())}. "
        "If it stands still, display the result or run the cell again."
    )


def _remarks(board: Board) -> list[str]:
    return [one_line(remark, _LONGEST_SENTENCE) for remark in board.heading.remarks]


def _verdict(board: Board) -> str:
    return one_line(board.confirmation.summary, _LONGEST_SENTENCE) if board.confirmation else ""


def _findings(board: Board) -> list[tuple[str, str]]:
    findings = board.advice.findings
    return [(each.kind, one_line(each.message, _LONGEST_SENTENCE)) for each in findings]


def _leaderboard(board: Board) -> list[list[str]]:
    """A header and the best rows, or nothing while no trial has a score."""
    metric, leaders, digits = board.heading.metric or "", board.scores.leaders, board.scores.digits
    if not leaders:
        return []
    validation = [name for name in leaders[0].metrics if name.startswith("val_") and name != metric]

    def score(row: Row, name: str) -> str:
        text = score_text(row.metrics[name], digits[name]) if name in row.metrics else ""
        spread = row.spread.get(name, math.nan) if name == metric else math.nan
        return f"{text} ± {float(f'{spread:.2g}'):g}" if math.isfinite(spread) else text

    columns = [["trial", *(str(row.number) for row in leaders)]]
    if table := board.confirmation:
        title = "confirmed (95%)" if table.confirms else "run again (95%)"
        columns.append([title, *(_interval(table, row, digits[metric]) for row in leaders)])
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
    lines = [f"in every trial: {', '.join(constants)}"] if constants else []
    lines += sentences.failures(board)
    if board.heading.path:
        lines.append(one_line(f"saved in {board.heading.path}"))
    return lines


def _paragraph(kind: str, lines: list[str]) -> str:
    text = "<br>".join(map(_with_code, filter(None, lines)))
    return text and f'<p class="tms-{kind}">{text}</p>'


def _with_code(sentence: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(sentence))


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
    if not (findings := _findings(board)):
        return ""
    items = "".join(f"<li><b>{escape(kind)}</b> {_with_code(text)}</li>" for kind, text in findings)
    advice = f'<ul class="tms-advice">{items}</ul>'
    if not board.advice.next_params:
        return advice
    text = escape(params_source(board.advice.next_params, []))
    return f"{advice}<details><summary>next_params</summary><pre>{text}</pre></details>"
