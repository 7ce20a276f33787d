"""The summary, and the view in a terminal or a log."""

import io
import math
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support.made_up_scans import (
    ADVICE,
    finalists,
    finished,
    heading,
    play,
    row,
    rows,
    scored,
    with_folds,
)

from tpu_magic import TpuMagicError
from tpu_magic.common.activity import Activity
from tpu_magic.explorer import Explorer, Progress, Row, terminal


def text_of(explorer):
    return explorer.mimebundle()["text/plain"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_grid_size_planned_trials_and_direction_come_before_any_trial(capsys):
    Explorer(heading(2, grid_size=1152)).show()
    assert capsys.readouterr().out == (
        "made-up on 8 virtual CPU devices, JAX: 1,152 combinations in the grid,"
        " 2 trials planned; lowest val_loss wins\n"
    )


def test_a_goal_that_is_known_late_is_said_once(capsys):
    explorer = Explorer(heading(2, metric="val_accuracy", direction=None))
    explorer.show()
    explorer.update_heading(direction="max")
    play(explorer, row(0))
    explorer.finish()
    assert capsys.readouterr().out.count("highest val_accuracy wins") == 1


@pytest.mark.parametrize(
    ("direction", "winner"), [("min", "0.1 (trial 1)"), ("max", "9 (trial 0)")]
)
def test_only_finite_completed_trials_win_and_the_earlier_wins_a_tie(direction, winner):
    table = [scored(n, score) for n, score in enumerate([9, 0.1, 9, 0.1, math.nan, -math.inf])]
    table += [scored(6, 0.0, status="pruned"), scored(7, 99, status="diverged"), scored(8, [1, 2])]
    assert f"best val_loss {winner}" in text_of(finished(table[::-1], direction=direction))


def test_the_summary_adds_up_compile_time_and_training_time():
    table = [scored(n, 1, compile_seconds=1.25, train_seconds=31) for n in range(2)]
    assert "compile time 2.5 s, training time 1 min 02 s" in text_of(finished(table))


def test_a_trial_that_is_run_again_replaces_its_row():
    explorer = Explorer(
        heading(2), [scored(0, 0.1, train_seconds=5), scored(1, 1, status="failed")]
    )
    explorer.trial_finished(scored(1, 0.5))
    explorer.trial_finished(scored(0, 0.9, train_seconds=2))
    explorer.finish()
    assert "2 of 2 trials done; best val_loss 0.5 (trial 1)" in text_of(explorer)
    assert "training time 2.0 s" in text_of(explorer)


def test_the_summary_folds_constants_and_names_a_failure():
    lines = text_of(finished(rows(24))).splitlines()
    assert lines[1].startswith("24 of 24 trials done, 1 failed, 1 diverged")
    assert lines[3].split()[:4] == ["trial", "val_loss", "val_accuracy", "lr"]
    assert "batch_size" not in lines[3]
    assert lines[-2:] == ["in every trial: batch_size=32", "trial 7 failed: ValueError: no luck"]


def test_the_summary_names_every_kind_of_failure_and_counts_a_nan_score():
    errors = ["A"] * 7 + ["B", "C", "D", "E", "F", "G"]
    table = [scored(n, 1, status="failed", error=error) for n, error in enumerate(errors)]
    lines = text_of(finished([*table, scored(13, math.nan)])).splitlines()
    assert lines[1] == "14 of 14 trials done, 13 failed, 1 without a score"
    assert lines[2:4] == ["trials 0, 1, 2, 3, 4 and 2 more failed: A", "trial 7 failed: B"]
    assert lines[-1] == "trials 11 and 12 failed in other ways: see the `error` column of `data`"


def test_close_scores_and_long_values_read_apart_and_a_lacking_parameter_is_blank():
    table = [
        scored(0, 0.693147, {"path": "x" * 50 + "a"}),
        scored(1, 0.693148, {"path": "x" * 50 + "b", "momentum": 0.9}),
    ]
    first, second = (line.split() for line in text_of(finished(table)).splitlines()[-2:])
    assert (first[1], first[2][-1], first[3:]) == ("0.693147", "a", [])
    assert (second[1], second[2][-1], second[3:]) == ("0.693148", "b", ["0.9"])


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "Unfinished, with 3 trials not run: the scan was interrupted, or is still running."),
        ({"interrupted": True}, "Interrupted, with 3 trials not run."),
        ({"remarks": ["Time: 3 not run."], "stopped_by": "time_limit"}, "Time: 3 not run."),
    ],
)
def test_a_scan_that_ends_short_of_its_plan_says_so_once(changes, said):
    lines = text_of(finished(rows(2), planned=5, **changes)).splitlines()
    assert [line for line in lines if "not run" in line] == [said]


def test_the_confirmed_winner_leads_and_verdict_and_advice_are_printed_once(capsys):
    explorer = Explorer(heading(5), [with_folds(scored(n, 0.1 + n / 100)) for n in range(5)])
    explorer.show()
    explorer.conclude(finalists([1, 2, 0, 3]), ADVICE)
    explorer.finish()
    printed = capsys.readouterr().out
    assert printed.count("Trial 1 wins") == printed.count("advice (edge): The score") == 1
    text = text_of(explorer)
    assert "best val_loss" not in text
    assert " ".join(text.splitlines()[3].split()) == "1 0.181 (0.171 to 0.191) 0.11 ± 0.0087 1"


def test_a_log_gets_its_progress_on_stdout(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LOG_LINES", 0)
    explorer = Explorer(heading(2))
    explorer.show()
    play(explorer, row(0))
    printed = capsys.readouterr()
    assert "1 of 2 trials done" in printed.out
    assert printed.err == ""


def test_the_time_limit_caps_the_time_left():
    explorer = Explorer(heading(100))
    assert "starting" in text_of(explorer)
    explorer.note_progress(Progress(Activity.COMPILING, 0.1, 7200))
    assert "compiling, 2 h 00 min left" in text_of(explorer)
    explorer.update_heading(deadline=time.time() + 3690)
    assert "1 h 01 min left" in text_of(explorer)


def test_a_terminal_gets_a_bar_and_a_log_gets_no_carriage_returns(monkeypatch, capsys):
    for stream, has_bar in [(Terminal(), True), (io.StringIO(), False)]:
        monkeypatch.setattr(sys, "stderr", stream)
        explorer = Explorer(heading(4))
        explorer.show()
        for trial in rows(4):
            play(explorer, trial)
        explorer.finish()
        assert ("\r 50%|" in stream.getvalue()) == has_bar
        assert ("\r" in stream.getvalue()) == has_bar
        assert "4 of 4 trials done; best val_loss" in capsys.readouterr().out


def test_users_text_steers_neither_a_browser_nor_a_terminal():
    nasty = "<img src=x>\x1b[2J\n\udc80"
    table = [replace(scored(n, n), params={nasty: f"{nasty}{n}", "c": nasty}) for n in range(2)]
    table.append(Row(number=2, params={}, status="failed", error=nasty))
    bundle = finished(table, name=nasty, device=nasty, remarks=[nasty], path=nasty).mimebundle()
    assert "<img" not in bundle["text/html"]
    assert "&lt;img src=x&gt;" in bundle["text/html"]
    assert all(line.isprintable() for line in bundle["text/plain"].split("\n"))


def test_a_stream_that_is_not_utf8_does_not_end_the_scan(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    finished(rows(1), name="größe").show()
    assert sys.stdout.buffer.getvalue().startswith(b"gr??e on")


@pytest.mark.parametrize(
    ("path", "cause"), [(".", "Is a directory"), (None, "needs a file's path")]
)
def test_to_html_refuses_what_it_cannot_write(path, cause):
    with pytest.raises(TpuMagicError, match=cause):
        finished(rows(1)).to_html(path)


@pytest.mark.once
def test_the_terminal_view_imports_no_widgets_and_no_scikit_learn():
    code = (
        "import sys\n"
        "from tpu_magic.explorer import Explorer, Heading, Row\n"
        "explorer = Explorer(Heading(name='x', metric='m'))\n"
        "explorer.show()\n"
        "for n in range(40):\n"
        "    explorer.trial_finished(Row(number=n, params={'n': n}, metrics={'m': n}))\n"
        "explorer.finish()\n"
        "print({'ipywidgets', 'anywidget', 'sklearn', 'IPython', 'pandas'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "40 trials done" in output
    assert output.endswith("set()\n")


def test_a_summary_has_a_date_and_tells_float64_scores_apart():
    table = [scored(n, 0.5 + n * 1e-9, ended="2026-06-15T12:00:00+00:00") for n in (1, 2)]
    bundle = finished(table).mimebundle()
    assert "on 2026-06-1" in bundle["text/html"]
    assert "0.500000001" in bundle["text/plain"]
    assert "0.500000002" in bundle["text/plain"]
