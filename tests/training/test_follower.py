"""`follow` in this process. The test stands in for the trainer between two rows."""

import json
import math
import shutil
import threading
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from support.lines import X, Y, line

from tpu_magic import TpuMagicError, TpuMagicWarning, follow
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.training import follower

pytestmark = pytest.mark.filterwarnings("error::tpu_magic.TpuMagicWarning")

FORMAT_1 = Path(__file__).parents[1] / "storage" / "fixtures" / "checkpoints-format-1"


def losses(rows):
    return [(row["checkpoint"], round(row["loss"], 3)) for row in rows]


@pytest.fixture
def finished():
    """A finished training of two epochs, with losses of 44 and 22, that nobody has followed."""
    return Path(shutil.copytree(FORMAT_1, "run", ignore=shutil.ignore_patterns("followed")))


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in the follower's sleeps, after each of which one action runs."""
    clock = SimpleNamespace(sleeps=[], actions=[], monotonic=lambda: sum(clock.sleeps))

    def sleep(seconds):
        clock.sleeps.append(seconds)
        assert len(clock.sleeps) < 100, "It does not end"
        if clock.actions:
            clock.actions.pop(0)()

    clock.sleep = sleep
    monkeypatch.setattr(follower, "time", clock)
    return clock


def test_a_row_has_the_exact_metrics_of_every_data_row(finished):
    assert next(follow(finished, X, Y)) == {
        "checkpoint": "epoch-0001.keras",
        "epoch": 1,
        "loss": pytest.approx(44),
        "mse": pytest.approx(np.mean((2 * X) ** 2)),
    }


def test_it_follows_a_training_from_before_its_folder_to_its_end():
    folder, models = CheckpointFolder("run"), [line(3), line(2), line(1)]
    seen, rows = threading.Event(), []

    def train():
        time.sleep(0.2)
        with folder.training():
            folder.save(1, models[0].save, {})
            seen.wait(120)
            folder.save(2, models[1].save, {})
            folder.save(3, models[2].save, {})

    trainer = threading.Thread(target=train)
    trainer.start()
    for row in follow("run", X, Y, every=0.01):
        rows.append(row)
        seen.set()
    trainer.join()
    assert [(row["epoch"], round(row["loss"])) for row in rows] == [(1, 66), (2, 44), (3, 22)]


def test_a_restart_repeats_nothing_and_other_data_starts_afresh(finished):
    assert next(follow(finished, X, Y))["epoch"] == 1
    moved = shutil.copytree(finished, "moved", copy_function=shutil.copy)
    with pytest.warns(TpuMagicWarning, match=r"Skipping 1 checkpoint .*followed"):
        assert losses(follow(moved, X, Y)) == [("epoch-0002.keras", 22)]
    assert [loss for _, loss in losses(follow(moved, X, Y - 1))] == [45, 23]


@pytest.mark.once
def test_two_followers_of_the_same_data_give_each_row_once(finished, monkeypatch):
    first = follow(finished, X, Y)
    with pytest.warns(TpuMagicWarning, match="Skipping 1"):
        rows = [next(first), *follow(finished, X, Y), *first]
    assert [row["epoch"] for row in rows] == [1, 2]

    def overtaken(*arguments):
        monkeypatch.setattr(follower, "evaluate", evaluate)
        assert len(list(follow(finished, X, Y + 1))) == 2
        return evaluate(*arguments)

    evaluate = follower.evaluate
    monkeypatch.setattr(follower, "evaluate", overtaken)
    assert list(follow(finished, X, Y + 1)) == []


def test_the_record_of_format_1_stays_readable():
    run = shutil.copytree(FORMAT_1, "run")
    with pytest.warns(TpuMagicWarning, match="Skipping 1 checkpoint"):
        assert losses(follow(run, X, Y)) == [("epoch-0002.keras", 22)]


@pytest.mark.once
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda text: text + b'{"format": 1, "checkp', id="killed in mid-write"),
        pytest.param(lambda text: text.rstrip(), id="no last line end"),
        pytest.param(lambda text: b"\xef\xbb\xbf" + text.rstrip(), id="BOM"),
        pytest.param(lambda text: text.replace(b"\n", b"\r\n\r\n"), id="CRLF and empty lines"),
    ],
)
def test_a_record_that_was_torn_or_edited_is_continued(change):
    (record,) = Path(shutil.copytree(FORMAT_1, "run")).glob("followed/*")
    record.write_bytes(change(record.read_bytes()))
    with pytest.warns(TpuMagicWarning, match="Skipping 1"):
        assert losses(follow("run", X, Y)) == [("epoch-0002.keras", 22)]
    lines = filter(None, record.read_bytes().splitlines())
    assert [round(json.loads(text)["metrics"]["loss"]) for text in lines] == [44, 22]


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "message"), [("junk\n", "line 1 .*delete that line"), ('{"format": 2}\n', "Upgrade")]
)
def test_a_record_that_cannot_be_understood_is_refused(text, message):
    (record,) = Path(shutil.copytree(FORMAT_1, "run")).glob("followed/*")
    record.write_text(text)
    with pytest.raises(TpuMagicError, match=message):
        next(follow("run", X, Y))


@pytest.mark.once
def test_a_folder_that_cannot_hold_the_record_is_still_followed(finished):
    (finished / "followed").write_text("in the way")
    with pytest.warns(TpuMagicWarning, match="a restart will evaluate"):
        assert len(list(follow(finished, X, Y))) == 2


def test_it_follows_model_checkpoint():
    callback = keras.callbacks.ModelCheckpoint("run/model-{epoch}.keras")
    history = line(1).fit(X, Y, validation_data=(X, Y), epochs=2, callbacks=[callback], verbose=0)
    rows = list(follow("run", X, Y, timeout=0))
    assert [(row["checkpoint"], row["epoch"]) for row in rows] == [
        ("model-1.keras", None),
        ("model-2.keras", None),
    ]
    assert [row["loss"] for row in rows] == pytest.approx(history.history["val_loss"])


@pytest.mark.once
def test_the_epoch_is_read_from_a_name_only_where_it_is_plain(monkeypatch):
    monkeypatch.setattr(follower, "evaluate", lambda *_: {})
    epochs = {"3epoch-0.31.keras": None, "Epoch_9-0.31.keras": 9, "epoch=10.keras": 10}
    for name in reversed(epochs):
        shutil.copy(FORMAT_1 / "epoch-0001.keras", name)
    rows = follow(".", X, Y, timeout=0)
    assert [(row["checkpoint"], row["epoch"]) for row in rows] == list(epochs.items())


def test_a_file_that_is_written_over_counts_again_but_only_when_whole(clock, finished):
    first, second = (path.read_bytes() for path in sorted(finished.glob("*.keras")))
    best = Path("best.keras")
    stages = [first, b"", second[:100], second[:-1], second]
    clock.actions = [lambda content=content: best.write_bytes(content) for content in stages]
    assert losses(follow(".", X, Y, timeout=2)) == [("best.keras", 44), ("best.keras", 22)]


@pytest.mark.once
def test_a_file_may_change_or_go_between_the_look_and_its_turn(clock, finished):
    (finished / "checkpoints.json").unlink()
    shutil.copy(finished / "epoch-0002.keras", finished / "epoch-0003.keras")
    rows = follow(finished, X, Y, timeout=2)
    next(rows)
    (finished / "epoch-0002.keras").unlink()
    (finished / "epoch-0003.keras").write_bytes(b"PK")
    clock.actions = [lambda: shutil.copy(FORMAT_1 / "epoch-0001.keras", "run/epoch-0003.keras")]
    assert losses(rows) == [("epoch-0003.keras", 44)]


@pytest.mark.once
def test_damaged_files_are_named_at_the_end(finished):
    content = bytearray((finished / "epoch-0001.keras").read_bytes())
    content[len(content) // 2] ^= 1
    (finished / "epoch-0001.keras").write_bytes(content)
    with zipfile.ZipFile(finished / "epoch-0003.keras", "w") as interrupted_save:
        interrupted_save.writestr("config.json", "{}")
    (finished / "._epoch-0002.keras").write_text("left by macOS")
    with pytest.warns(TpuMagicWarning, match=r"damaged: epoch-0001.keras, epoch-0003.keras in"):
        assert losses(follow(finished, X, Y)) == [("epoch-0002.keras", 22)]


@pytest.mark.once
def test_delay_every_and_timeout(clock):
    with pytest.warns(TpuMagicWarning, match=r"No \.keras checkpoint appeared"):
        assert list(follow("never", X, Y, delay=30, every=2, timeout=5)) == []
    assert clock.sleeps == [30, 2, 2, 1]
    assert not Path("never").exists()


@pytest.mark.once
def test_the_timeout_counts_from_the_last_news_and_not_the_callers_time(clock, finished):
    clock.actions = [list, list, lambda: shutil.copy(finished / "epoch-0001.keras", "a.keras")]
    for _ in follow(".", X, Y, timeout=3):
        clock.sleeps.append(1000)
    assert clock.sleeps == [0, 1, 1, 1000, 1, 1, 1]


@pytest.mark.once
def test_a_failed_training_ends_it_and_is_reported():
    with pytest.raises(ZeroDivisionError), CheckpointFolder("run").training():
        _ = 1 / 0
    with pytest.warns(TpuMagicWarning) as said:
        assert list(follow("run", X, Y)) == []
    assert "did not finish" in str(said[0].message)


@pytest.mark.once
def test_a_diverged_model_is_a_row_and_its_record_is_standard_json():
    line(math.nan).save("nan.keras")
    (row,) = follow(".", X, Y, timeout=0)
    assert math.isnan(row["loss"])
    assert json.loads(next(Path().glob("followed/*")).read_text())["metrics"]["loss"] == "nan"


def test_named_inputs_and_a_metric_per_class():
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    model = keras.Model(inputs, keras.layers.Concatenate()([inputs["a"], inputs["b"]]))
    model.compile("sgd", "mae", metrics=[keras.metrics.F1Score(name="f1")])
    model.save("model.keras")
    x = {"b": np.array([[0.0], [1], [1]]), "a": np.array([[1.0], [0], [0]])}
    (row,) = follow(".", x, np.array([[1.0, 0], [1, 0], [0, 1]]), timeout=0)
    assert row["f1"] == pytest.approx([2 / 3, 2 / 3], abs=1e-5)


def test_a_layer_of_your_own_needs_to_be_known_and_nothing_is_lost_until_then():
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    model = keras.Sequential([keras.Input((1,)), Twice()])
    model.compile("sgd", "mae")
    model.save("model.keras")
    with pytest.raises(TpuMagicError, match=r"custom_object_scope.*Twice"):
        list(follow(".", X, Y, timeout=0))
    with keras.saving.custom_object_scope({"Twice": Twice}):
        rows = follow(".", X, Y, timeout=0)
    assert losses(rows) == [("model.keras", 44)]


def test_it_works_in_a_connected_process_inside_and_outside_the_scope(runtime, finished):
    rows = follow(finished, X, Y)
    with runtime.scope():
        inside = next(rows)
    assert [loss for _, loss in losses([inside, *rows])] == [44, 22]


def test_data_of_another_shape_is_refused(finished):
    with pytest.raises(TpuMagicError, match=r"Cannot evaluate epoch-0001\.keras on this data"):
        next(follow(finished, np.ones((4, 3)), np.ones(4)))
    assert not (finished / "followed").exists()


@pytest.mark.once
def test_an_uncompiled_model_is_refused():
    line(1, compiled=False).save("model.keras")
    with pytest.raises(TpuMagicError, match="Compile the model"):
        next(follow(".", X, Y))


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "`every` is 0"),
        ({"timout": 1}, "timeout"),
        ({"delay": "5"}, "`delay` is '5'"),
        ({"timeout": -1}, "`timeout` is -1"),
        ({"timeout": math.nan}, "`timeout` is nan"),
        ({"x": iter([(X, Y)]), "y": None}, "`x` is a list_iterator.*Pass arrays"),
        ({"y": Y[:-1]}, "`x` has 45 rows.*`y` has 44 rows"),
    ],
)
def test_bad_arguments_are_refused_by_the_call(arguments, message):
    with pytest.raises(TpuMagicError, match=message):
        follow("run", **{"x": X, "y": Y, **arguments})
