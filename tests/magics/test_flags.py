import inspect

import pytest

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.common.arguments import scan_cell, takes_flags
from tpu_magic.magics import flags

pytestmark = pytest.mark.once


def parse(line):
    return flags.parse(line, flags.of_scan(), "%%tpu_scan")


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (" ", {}),
        ("--metric val_mae --direction=min", {"metric": "val_mae", "direction": "min"}),
        ("--workers 2 --fresh --no-fast", {"workers": 2, "fresh": True, "fast": False}),
        ("--directory '/drive/My Drive/runs'", {"directory": "/drive/My Drive/runs"}),
        ("--directory run#2 # it's a comment", {"directory": "run#2"}),
        ("--cv 5 --confirm 3 --time-limit 2h", {"cv": 5, "confirm": 3, "time_limit": "2h"}),
        ("--together auto --val-split .2", {"together": "auto", "val_split": 0.2}),
        ("--together=4 --no-save-weights", {"together": 4, "save_weights": False}),
        ("--ignore-changes stamp,log_dir", {"ignore_changes": ["stamp", "log_dir"]}),
        ("--constraints 'a > 1, b < 20'", {"constraints": ["a > 1", "b < 20"]}),
        ("--ignore-changes --seed 0", {"ignore_changes": True, "seed": 0}),
    ],
)
def test_flags_become_keyword_arguments(line, options):
    assert parse(line) == options


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--metrc val_loss", "Did you mean `--metric`"),
        ("--work 2", "Did you mean `--workers`"),
        ("val_loss", "Its flags are .*--metric, --direction"),
        ("--emulate 8", "`%tpu --emulate N` in an earlier cell"),
        ("--metric", "`--metric` takes a text"),
        ("--metric --fresh", "`--metric` takes a text"),
        ("--workers two", "whole number"),
        ("--fresh=False", "--no-fresh"),
        ("--no-fresh=1", "`--fresh` or `--no-fresh`"),
        ("--metric=", "`--metric` takes a text"),
        ("--keep_models 3", "Did you mean `--keep-models`"),
        ("--together all", "whole number or auto"),
        ("--ignore-changes a, b", "and no spaces"),
        ("--ignore-changes a,", "names with commas"),
        ("--help", "has no flag `--help`"),
        ("--fast --no-fast", "twice"),
        ("--directory 'runs", "No closing quotation"),
    ],
)
def test_bad_flags_are_refused_with_the_cure(line, message):
    with pytest.raises(TpuMagicError, match=message):
        parse(line)


def test_flags_reach_the_scans_of_their_cell_only():
    scan = takes_flags(lambda **options: options)
    with scan_cell({"metric": "val_mae"}) as cell:
        assert not cell.started_a_scan
        assert scan(seed=1) == {"seed": 1, "metric": "val_mae"}
        assert scan(metric="val_mae") == {"metric": "val_mae"}
        with pytest.raises(TpuMagicError, match=r"to 'val_mae', and the call sets it to 'loss'"):
            scan(metric="loss")
    assert cell.started_a_scan
    assert scan() == {}


def test_every_option_that_can_be_text_has_a_flag():
    parameters = inspect.signature(tpu_magic.scan).parameters.values()
    options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    objects = {"x_val", "y_val", "groups", "start_with", "boolean_limit", "performance_target"}
    assert set(flags.of_scan()) == options - objects
