"""Scans on real Ray workers, from Python. Model functions are closures, so they travel whole."""

import importlib
import logging
import os
import signal
import sys
import threading
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import optuna
import psutil
import pytest
import ray
from support.ray_env import loopback_only, no_process_left, ray_cluster, running, wait_until

from tpu_magic import TpuMagicError, TpuMagicWarning, load, scan, trial
from tpu_magic.cluster.output import CapturedOutput
from tpu_magic.cluster.workers import Died, Message
from tpu_magic.data.splits import ScanData, Splits
from tpu_magic.evaluation import parallel
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.parallel import _ParallelRunner, _Report, _Started
from tpu_magic.evaluation.progress import saving as progress
from tpu_magic.evaluation.runner import Evaluation, Outcome, Setup
from tpu_magic.explorer import Explorer
from tpu_magic.storage import Result

X = np.random.default_rng(0).normal(size=(72, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)
DATA = {"x": X[:48], "y": Y[:48], "x_val": X[48:], "y_val": Y[48:]}


@pytest.fixture(scope="module", autouse=True)
def _loopback():
    with loopback_only():
        yield


def regression(before=lambda params: None, after_epoch=lambda params, epoch: None):
    def model_function(x_train, y_train, x_val, y_val, params):
        before(params)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(params["rate"]), params.get("loss", "mse"))
        hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, _: after_epoch(params, e))
        history = model.fit(
            x_train,
            y_train,
            validation_data=(x_val, y_val),
            batch_size=24,
            epochs=4,
            shuffle=False,
            callbacks=[hook],
            verbose=0,
        )
        return history, model

    return model_function


def meeting(folder, name):
    """Holds each worker's first trial until two different `name()`s have arrived."""
    folder.mkdir()

    def meet(params):
        (folder / str(name())).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.05)

    return meet


@pytest.fixture
def live_curves(monkeypatch, tmp_path):
    """For each epoch that the explorer hears of: its trial's epochs so far, and the thread."""
    seen, epoch_ended = [], Explorer.epoch_ended

    def noting(explorer, number, logs, evaluation):
        epoch_ended(explorer, number, logs, evaluation)
        trial = explorer._board.running[number]
        seen.append((len(trial.curves[evaluation].epochs), threading.current_thread()))
        (tmp_path / f"shown {trial.params['rate']}").touch()

    monkeypatch.setattr(Explorer, "epoch_ended", noting)
    return seen


def by_rate(result, column):
    return result.data.set_index("rate").sort_index()[column]


# TensorFlow's workers meet one process in the cluster notebook, which starts them anyway.
@pytest.mark.slow
@pytest.mark.once
def test_workers_give_the_results_of_one_process_though_one_is_killed(
    runtime, tmp_path, capsys, caplog, monkeypatch, live_curves
):
    meet = meeting(tmp_path / "workers", os.getpid)
    strategy, compiles = runtime.strategy, []

    def squared(y_true, y_pred):
        return keras.ops.mean((y_true - y_pred) ** 2, axis=-1)

    (tmp_path / "own_settings.py").write_text("GREETING = 'as in the file'")
    monkeypatch.syspath_prepend(tmp_path)
    own_settings = importlib.import_module("own_settings")
    own_settings.GREETING = "as set here"

    def before(params):
        meet(params)
        print(own_settings.GREETING, file=sys.stderr)
        logging.error("logged at %s", params["rate"])
        warnings.warn("warned", stacklevel=1)
        assert params["loss"] is squared
        with strategy.scope():  # The worker's own, and not this process's emulated devices.
            assert strategy.num_replicas_in_sync == 1
        compiles.clear()
        if keras.backend.backend() == "jax":
            sys.modules["jax"].monitoring.register_event_duration_secs_listener(
                lambda event, *_, **__: compiles.append("backend_compile" in event)
            )
        print(f"Rate {params['rate']} on {keras.backend.backend()}")
        if params["rate"] == 0.5:
            raise ValueError("too bold", threading.Lock())

    def die_once(params, epoch):
        if epoch == 3:
            print(f"Compiled: {any(compiles)}")
        if (params["rate"], epoch) == (0.1, 2) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            while not (tmp_path / "shown 0.1").exists():
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    params = {"rate": [0.01, 0.05, 0.1, 0.2, 0.5], "loss": [squared]}
    options = {**DATA, "params": params, "seed": 1}
    with no_process_left(), pytest.warns(TpuMagicWarning, match="worker died") as warned:
        many = scan(
            model=regression(before, die_once), experiment_name="many", workers=2, **options
        )
    printed, errors = capsys.readouterr()
    assert errors.count("as set here") == 5
    assert "logged at 0.2" in caplog.text
    assert "warned" in [str(warning.message) for warning in warned]
    assert printed.count(f"Rate 0.1 on {runtime.backend}") == 1
    if runtime.backend == "jax":  # Four trials end on at most three workers.
        assert "Compiled: True" in printed
        assert "Compiled: False" in printed
    assert 2 <= len(list((tmp_path / "workers").iterdir())) <= 3
    assert list(by_rate(many, "status")) == ["completed"] * 4 + ["failed"]
    assert "too bold" in by_rate(many, "error")[0.5]
    assert list(by_rate(many, "round_epochs")[:0.2]) == [4] * 4
    assert set(live_curves) == {(epochs, threading.main_thread()) for epochs in (1, 2, 3, 4)}

    alone = scan(model=regression(), experiment_name="one", **options)
    expected = list(by_rate(alone, "val_loss")[:0.2])
    assert list(by_rate(many, "val_loss")[:0.2]) == pytest.approx(expected, rel=1e-3)
    best = load(many.path).best_model(custom_objects={"squared": squared})
    errors = best.predict(X[48:], verbose=0) - Y[48:]
    assert np.mean(errors**2) == pytest.approx(min(expected), rel=1e-3)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.filterwarnings("ignore:os.fork")
class TestTwoNodes:
    @pytest.fixture(scope="class")
    def cluster(self):
        devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
        nodes = [{"NODE": name, **devices} for name in ("one", "two")]
        with no_process_left(), ray_cluster(*nodes) as address:
            yield address

    def test_search_and_pruning_on_a_worker_for_each_node(self, cluster, tmp_path):
        meet = meeting(tmp_path / "workers", lambda: f"{os.environ['NODE']} {os.getpid()}")
        workers = tmp_path / "workers"

        def note(params, epoch):
            with (tmp_path / "epochs").open("a") as file:
                file.write(f"{params['rate']}\n")

        # The loss starts near 100. A rate near 0.4 is under the threshold after its first epoch.
        result = scan(
            **{**DATA, "y": Y[:48] + 10, "y_val": Y[48:] + 10},
            params={"rate": [1e-5, 2e-5, 3e-5, 0.35, 0.4, 0.45]},
            model=regression(meet, note),
            experiment_name="nodes",
            search="tpe",
            prune=optuna.pruners.ThresholdPruner(upper=30),
            round_limit=6,
            seed=0,
            cluster=cluster,
        )
        nodes, pids = zip(*(path.name.split() for path in workers.iterdir()), strict=True)
        assert sorted(nodes) == ["one", "two"]
        assert len(result.data) == 6
        assert set(result.data.status) == {"pruned", "completed"}
        for row in result.data.itertuples():
            hopeless = row.rate < 0.1
            assert (row.status, row.round_epochs) == (("completed", 4), ("pruned", 1))[hopeless]
        assert len((tmp_path / "epochs").read_text().split()) == result.data.round_epochs.sum()
        assert not ray.is_initialized()
        wait_until(
            lambda: not running(p for p in psutil.process_iter() if str(p.pid) in pids),
            "the workers to end",
            30,
        )

    @pytest.mark.jax
    def test_every_trial_has_the_nodes_devices_the_policy_and_the_stream(self, cluster):
        class Batches(keras.utils.PyDataset):
            num_batches = 3

            def __getitem__(self, index):
                return X[24 * index :][:24], Y[24 * index :][:24]

        def model_function(x_train, y_train, x_val, y_val, params):
            keras.backend.clear_session(free_memory=False)
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(params["rate"]), "mse")
            history = model.fit(x_train, validation_data=(x_val, y_val), verbose=0)
            devices = len(model.weights[0].value.sharding.device_set)
            steps = int(model.optimizer.iterations.numpy())
            assert (devices, model.compute_dtype, steps) == (2, "bfloat16", 3)
            return history, model

        keras.config.set_dtype_policy("mixed_bfloat16")
        try:
            result = small_scan(
                x=Batches(),
                y=None,
                params={"rate": [0.1, 0.2, 0.3]},
                model=model_function,
                cluster=cluster,
                workers=1,
            )
        finally:
            keras.config.set_dtype_policy("float32")
        assert list(result.data.status) == ["completed"] * 3, list(result.data.error)

    def test_a_trial_goes_on_where_its_worker_died(self, cluster):
        def before(params):
            progress.SECONDS_BETWEEN_SAVES, progress.LARGEST_SHARE_OF_TIME = 0, np.inf

        def die_once(params, epoch):
            with (trial().folder / "epochs").open("a") as file:
                file.write(str(epoch))
            if trial().number == 1 and (trial().folder / "epochs").read_text() == "012":
                os.kill(os.getpid(), signal.SIGKILL)

        options = {"params": {"rate": [0.1, 0.2]}, "seed": 0}
        result = small_scan(
            model=regression(before, die_once), cluster=cluster, workers=1, **options
        )
        assert sorted(path.read_text() for path in result.path.rglob("epochs")) == ["01223", "0123"]
        assert not list(result.path.glob("progress/*"))
        alone = small_scan(model=regression(), experiment_name="alone", workers=None, **options)
        for ours, theirs in zip(result.round_history, alone.round_history, strict=True):
            assert ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=1e-3)

    def test_workers_with_another_keras_are_refused(self, cluster, monkeypatch):
        installed = mock.Mock(version=lambda _: "3.0.1")
        monkeypatch.setattr("tpu_magic.cluster.workers.installed", installed)
        with pytest.raises(TpuMagicError, match=r"this process has Keras 3\.0\.1"):
            small_scan(cluster=cluster)


def evaluation_in(run):
    folders = {"folder": run / "trials/7", "progress_folder": run / "progress/7"}
    return Evaluation(key=7, trial=7, params={}, seed=0, **folders)


@pytest.mark.once
def test_a_worker_without_the_runs_disk_sends_the_trials_files_back(runtime, tmp_path):
    evaluation = evaluation_in(tmp_path / "on another machine")

    def model_function(*call):
        (trial().folder / "logs").mkdir()
        (trial().folder / "logs/note").write_text("written far away")
        assert not (tmp_path / "on another machine").exists()
        return {"val_loss": 1.0}

    setup = Setup(model=model_function, splits=Splits(ScanData(X, Y, X, Y, None), []))
    report = parallel._run(
        Evaluator(setup), evaluation, mock.Mock(), CapturedOutput(), prunes=False
    )
    runner, _ = runner_hearing(("a", STARTED), ("a", Message(report, True)))
    runner.submit(evaluation)
    assert runner.wait()[1].result.status == "completed"
    assert (evaluation.folder / "logs/note").read_text() == "written far away"


STARTED = Message(_Started("1 CPU device", []), True)
ENDED = Message(_Report(Outcome(Result()), [], None, None, {}), True)
DIED = Died("Ray's account")


def runner_hearing(*news, names="a"):
    """A runner whose workers have that to report, one piece at a time."""
    workers = mock.Mock(places=dict.fromkeys(names), **{"news.side_effect": [[n] for n in news]})
    runner = _ParallelRunner(workers, pytest.fail, [])
    runner.wait_for_a_worker()
    return runner, workers


def handed_out(workers):
    return [(call.args[0], call.args[1].key) for call in workers.resume.mock_calls]


@pytest.mark.once
def test_a_trial_that_kills_every_worker_fails_with_the_likely_cause_and_the_next_one_runs():
    lives = [("a", STARTED), ("a", DIED)] * 3
    runner, workers = runner_hearing(*lives, ("a", STARTED), ("a", ENDED))
    runner.submit(evaluation := evaluation_in(Path("run")))
    with pytest.warns(TpuMagicWarning, match="runs again") as said:
        key, outcome = runner.wait()
    assert (key, outcome.result.status, outcome.result.traceback) == (7, "failed", DIED.cause)
    assert "too little memory" in outcome.result.error
    assert (len(said), workers.start.call_count) == (2, 3)
    runner.submit(replace(evaluation, key=8))
    assert runner.wait()[1].result.status == "completed"
    assert handed_out(workers) == [("a", 7)] * 3 + [("a", 8)]


@pytest.mark.once
def test_no_trial_waits_for_a_worker_that_has_not_started():
    runner, workers = runner_hearing(("b", STARTED), ("b", ENDED), ("b", ENDED), names="ab")
    for key in range(2):
        assert runner.has_room
        runner.submit(replace(evaluation_in(Path("run")), key=key))
    assert not runner.has_room
    assert [runner.wait()[0] for _ in range(2)] == [0, 1]
    assert handed_out(workers) == [("b", 0), ("b", 1)]


@pytest.mark.once
def test_workers_that_cannot_start_stop_the_scan(monkeypatch):
    with pytest.raises(TpuMagicError, match=r"died 3 times while starting.*Ray's account"):
        runner_hearing(*[("a", DIED)] * 3)
    monkeypatch.setattr(parallel, "START_SECONDS", -1)
    with pytest.raises(TpuMagicError, match="No worker has started"):
        _ParallelRunner(mock.Mock(news=list), pytest.fail, []).wait_for_a_worker()


def small_scan(**changes):
    options = {"params": {"rate": [0.1]}, "model": regression(), "experiment_name": "e"}
    return scan(**{**DATA, **options, "workers": 2, **changes})


@pytest.mark.once
class TestRefusalsBeforeAnythingStarts:
    @pytest.fixture(autouse=True)
    def _no_ray(self, monkeypatch):
        monkeypatch.setattr(ray, "init", lambda *a, **k: pytest.fail("Ray was started"))

    def test_an_unpicklable_capture(self):
        guard = threading.Lock()
        with pytest.raises(TpuMagicError, match=r"captures `guard`.*cannot be pickled"):
            small_scan(model=regression(lambda params: guard))

    def test_a_large_capture(self):
        table = np.zeros(101_000_000, "uint8")
        with pytest.raises(TpuMagicError, match=r"captures `table`.*101 MB"):
            small_scan(model=regression(lambda params: table))

    def test_an_unpicklable_parameter(self):
        guard = threading.Lock()
        with pytest.raises(TpuMagicError, match=r"parameter 'hook'.*cannot be pickled"):
            small_scan(params={"rate": [0.1], "hook": [None, lambda: guard]})

    def test_unpicklable_data(self):
        class Batches(keras.utils.PyDataset):
            num_batches = 1

            def __init__(self):
                super().__init__()
                self.guard = threading.Lock()

            def __getitem__(self, index):
                return X, Y

        with pytest.raises(TpuMagicError, match="`x` cannot be sent to workers"):
            small_scan(x=Batches(), y=None, x_val=Batches(), y_val=None)

    def test_local_workers_beside_a_tpu(self, monkeypatch):
        monkeypatch.delenv("JAX_PLATFORMS", raising=False)
        monkeypatch.setattr("tpu_magic.cluster.workers.find_tpu", object)
        with pytest.raises(TpuMagicError, match="would fight over it"):
            small_scan()

    @pytest.mark.parametrize("workers", [0, -1, 1.5, "2", True])
    def test_a_bad_number_of_workers(self, workers):
        with pytest.raises(TpuMagicError, match="`workers` is"):
            small_scan(workers=workers)

    def test_no_ray(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "ray", None)
        for name in list(sys.modules):
            if name.startswith(("tpu_magic.cluster", "tpu_magic.evaluation.parallel")):
                monkeypatch.delitem(sys.modules, name)
        with pytest.raises(TpuMagicError, match=r"tpu_magic\[ray\]"):
            small_scan()


@pytest.mark.tensorflow
def test_a_tf_data_set_is_refused(runtime, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(ray, "init", lambda *a, **k: pytest.fail("Ray was started"))
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(24)
    with pytest.raises(TpuMagicError, match="`x` cannot be sent to workers"):
        small_scan(x=batches, y=None, x_val=batches, y_val=None)
