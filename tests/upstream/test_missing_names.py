"""Each private name is taken away in turn, as a new release might.

Deleting one would break its own library, so the name that we look for is changed instead.
"""

import importlib
import itertools
import pkgutil
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import keras
import pytest
from cachetools import Cache
from support.fitting import BACKEND, assert_close, classifier, on, outcome, rows_of, runtime_of
from support.scans import linear_model, quick_scan

from tpu_magic import TpuMagicError, TpuMagicWarning, upstream
from tpu_magic.common.process import process_state
from tpu_magic.upstream.names import ALL, TESTED_VERSIONS, PrivateName

pytestmark = pytest.mark.filterwarnings("ignore::tpu_magic.TpuMagicWarning")

for module in pkgutil.iter_modules(upstream.__path__, "tpu_magic.upstream."):
    importlib.import_module(module.name)

X, Y, _ = rows_of(8)
_scans = itertools.count()


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, number):
        return (X,)


def fitting():
    optimizer = keras.optimizers.SGD(0.1)  # From outside the scope.
    with on(2):
        stack = classifier()
        model = keras.Model(stack.inputs[0], stack.outputs[0])
        model.compile(optimizer, stack.loss, metrics=["accuracy"])
        history = model.fit(X, Y, 8, 1, 0, shuffle=False)
        return outcome(model, history)


def scoring():
    with on(1):
        model = classifier()
        return model.predict(Batches(), verbose=0), model.evaluate(X, Y, verbose=0)


def one_epoch(x_train, y_train, x_val, y_val, params):
    model = linear_model(params["rate"])
    return model.fit(x_train, y_train, 24, verbose=0, validation_data=(x_val, y_val)), model


def scanning():
    result = quick_scan(one_epoch, {"rate": [0.1]}, name=f"keras {next(_scans)}", seed=0)
    return result.data["val_loss"].tolist(), result.best_model().get_weights()


def searching():
    options = {"round_limit": 3, "reduction_method": "correlation", "reduction_metric": "val_loss"}
    result = quick_scan(params={"a": (0, 4, 4)}, name=f"formula {next(_scans)}", seed=0, **options)
    return result.data["val_loss"].tolist()


def pipeline():
    import tensorflow as tf

    from tpu_magic.data.pipelines import undistributed, with_all_rows

    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    padded = rows.padded_batch(6, drop_remainder=True).map(lambda x, y: (x, y)).repeat()
    distributed = runtime_of(2).strategy.experimental_distribute_dataset(padded)
    whole, _ = with_all_rows(undistributed(distributed, "x"), 1, "x")
    return list(whole.as_numpy_iterator())


def scanning_a_dataset():
    import tensorflow as tf

    rows = tf.data.Dataset.from_generator(lambda: [], output_signature=tf.TensorSpec(()))
    dataset = rows.map(lambda row: row).batch(4)
    return quick_scan(x=dataset, y=None, name=f"data {next(_scans)}").data["val_loss"].tolist()


def forget_programs():
    for value in process_state().values():
        if isinstance(value, Cache):
            value.clear()


def run_and_record(work):
    """The work's results, and the names that it looks up."""
    with mock.patch.object(PrivateName, "of", autospec=True, side_effect=PrivateName.of) as of:
        return work(), {call.args[0] for call in of.call_args_list}


@pytest.fixture(scope="module")
def uses(runtime, tmp_path_factory):
    """For each name that some work uses: how to run that work again, and its results."""
    found = {}
    works = [searching, scoring, fitting, scanning]
    if BACKEND == "tensorflow":
        works = [pipeline, scanning_a_dataset, fitting]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("names"))
        for work in works:
            forget_programs()
            (results, at_first), (_, always) = run_and_record(work), run_and_record(work)
            for name in always:
                found.setdefault(name, (work, results))
            for name in at_first:
                found.setdefault(name, (lambda work=work: (forget_programs(), work())[1], results))
    return found


@contextmanager
def without(name):
    """Yields a list that gets the notices of the block, those of other threads included."""
    notices = []
    with (
        mock.patch.object(name, "name", f"{name.name}_is_gone"),
        mock.patch.dict(process_state(), said=set()),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", TpuMagicWarning)
        yield notices
    notices += [str(each.message) for each in caught if each.category is TpuMagicWarning]


def library_of(name):
    return name.home.partition(".")[0]


def is_of_this_backend(name):
    return (library_of(name) == "tensorflow") == (BACKEND == "tensorflow")


def test_a_name_that_serves_speed_costs_one_notice_and_changes_no_number(uses):
    for name, (work, expected) in uses.items():
        if name.speeds_up and is_of_this_backend(name):
            with without(name) as notices:
                assert_close(work(), expected)
            told = [notice for notice in notices if "_is_gone" in notice]
            assert len(told) == 1, name
            assert name.speeds_up in told[0]


def test_an_essential_name_is_reported_with_the_versions(uses):
    unreported = []
    for name, (work, _) in uses.items():
        if not name.speeds_up:
            # A scan does not give up a trained score, so it may report the error in a notice.
            with without(name) as reports:
                try:
                    work()
                except TpuMagicError as error:
                    reports.append(str(error))
            version = sys.modules[library_of(name)].__version__
            wanted = (f"{name.name}_is_gone", version, *TESTED_VERSIONS[library_of(name)])
            if not any(all(part in text for part in wanted) for text in reports):
                unreported.append((name, reports))
    assert not unreported, "\n".join(map(str, unreported))


def test_the_work_above_uses_each_name_that_has_a_way_round(uses):
    here = filter(is_of_this_backend, ALL)
    unused = {name.name for name in here if name.speeds_up and name not in uses}
    assert unused <= {"tensorflow", "_available"}  # Used only until TensorFlow is imported.


@pytest.mark.once
def test_any_essential_name_gives_the_error_when_it_or_its_module_is_gone():
    for name in ALL:
        if not name.speeds_up:
            with pytest.raises(TpuMagicError, match=f"has no `{name.home}.{name.name}`.*tested"):
                name.of(object())
            with mock.patch.dict(sys.modules, {name.home: None}), pytest.raises(TpuMagicError):
                name.get()
