"""A change of a file that evaluations read starts a new run, and a new download does not."""

import os
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
from support.identities import cell
from support.ray_env import loopback_only
from support.scans import noticing, quick_scan, regression

import tpu_magic
from tpu_magic.identity import file_access

pytestmark = [pytest.mark.usefixtures("runtime")]
START = """
import os, pathlib, tempfile, h5py, keras, tpu_magic
from concurrent.futures import ThreadPoolExecutor
def read(name): return int(pathlib.Path(name).read_text())
"""


def scan(score, before="", **options):
    source = f"{START}{before}\ndef model(x, *call): return {{'val_loss': {score}}}"
    return noticing(cell(source)["model"], {"a": [1]}, **options)


def reused(*arguments, **options):
    return scan(*arguments, **options)[0].details["reused"]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    "score",
    [
        "read('in/%s.txt' % call[3]['a'])",
        "ThreadPoolExecutor().submit(read, f'in/{1}.txt').result()",
    ],
)
def test_contents_count_and_times_do_not(score):
    write("in/1.txt", "1")
    scan(score)
    os.utime("in/1.txt", (0, 0))
    assert reused(score) == 1
    write("in/1.txt", "2")
    result, said = scan(score)
    assert result.data["val_loss"].tolist() == [2]
    assert "the file in/1.txt changed" in said
    assert tpu_magic.runs("quick")["changed"][1] == "the file in/1.txt"
    write("in/1.txt", "3")
    assert [reused(score, ignore_changes=names) for names in (["in"], True)] == [1, 0]


def test_paths_in_the_data_count_however_they_are_read():
    paths = np.array([f"{number}.png" for number in range(40)])
    for path in paths:
        write(path, "1")
    assert [reused("1", x=paths) for _ in range(2)] == [0, 1]
    write("17.png", "2")
    assert reused("1", x=paths) == 0


def test_a_new_file_in_a_listed_folder_counts():
    write("in/1.txt", "1")
    assert [reused("len(os.listdir('in'))") for _ in range(2)] == [0, 1]
    write("in/2.txt", "1")
    assert scan("len(os.listdir('in'))")[0].data["val_loss"].tolist() == [2]


def test_what_trials_write_does_not_count():
    before = """
def log():
    pathlib.Path("log.txt").write_text("1")
    h5py.File("best.h5", "w").close()
    h5py.File("best.h5").close()
    return read("log.txt")"""
    write("log.txt", "old")
    scan("log()", before)
    os.remove("best.h5")
    write("log.txt", "other")
    assert reused("log()", before) == 1


@pytest.mark.parametrize(
    "folder", ["os.path.expanduser('~/.keras/datasets')", "tempfile.mkdtemp()"]
)
def test_a_new_machine_resumes_unless_its_download_differs(folder, tmp_path_factory, monkeypatch):
    def on_a_new_machine(text):
        monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
        place = eval(folder)
        write(f"{place}/1.txt", text)
        paths = np.array([f"{place}/1.txt"] * 40)
        return reused("read(x[0]) + len(os.listdir(FOLDER))", f"FOLDER = {place!r}", x=paths)

    assert [on_a_new_machine(text) for text in "112"] == [0, 1, 0]


def test_a_file_is_recorded_before_the_first_result():
    before = """
def killed():
    tpu_magic.trial().report(read(f"{1}.txt"), 0)
    assert "1.txt" in next(pathlib.Path("quick").glob("*/journal.jsonl")).read_text()
    return 1"""
    write("1.txt", "1")
    assert scan("killed()", before)[0].data["status"].tolist() == ["completed"]


def test_beyond_the_bound_only_sizes_count(monkeypatch):
    monkeypatch.setattr(file_access, "MOST_FILES", 3)
    paths = np.array([f"{number}.png" for number in range(39)] + ["labels.csv"])
    for path in paths:
        write(path, "1")
    (record,) = tpu_magic.storage.read_run(quick_scan(x=paths).path).files_used
    assert (len(record.sizes), len(record.digests), "labels.csv" in record.digests) == (40, 4, True)
    write(min(record.sizes.keys() - record.digests.keys()), "12")
    assert quick_scan(x=paths).details["reused"] == 0


@pytest.mark.tensorflow
def test_the_files_of_a_pipeline_that_the_function_makes_count():
    import tensorflow as tf

    write("1.txt", "1")
    rows = tf.data.TextLineDataset(["1.txt"]).map(tf.strings.to_number).batch(1)
    with file_access.listening() as log:
        file_access.hear_stream(rows)
    assert log.take() == [(file_access.Access.READ, os.path.abspath("1.txt"))]


def test_trials_that_read_files_train_together():
    def model(x, y, x_val, y_val, params):
        rate = float(Path(f"{params['a']}.txt").read_text())
        return regression(x, y, x_val, y_val, {"rate": rate})

    for number in range(3):
        write(f"{number}.txt", "0.1")
    result = quick_scan(model, {"a": [0, 1, 2]}, together=3)
    assert result.details["together"] == (3 if keras.config.backend() == "jax" else 1)
    write("2.txt", "0.2")
    assert "the file 2.txt changed" in noticing(model, {"a": [0, 1, 2]}, round_limit=1)[1]


@pytest.mark.slow
@pytest.mark.once
def test_files_that_workers_read_count():
    score = "read(f'{1}.txt')"
    write("1.txt", "1")
    with loopback_only():
        result, _ = scan(score, workers=1)
    records = tpu_magic.storage.read_run(result.path).files_used
    assert [(record.sizes, record.listings) for record in records] == [({"1.txt": 1}, {})]
    assert reused(score) == 1
