"""Real scans in the file that `to_html` writes, opened from `file://` with no network."""

import re

import pytest
from support.scans import Calls, linear_model, quick_scan

import tpu_magic

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.usefixtures("runtime")]


@pytest.fixture
def pages_of(visit, tmp_path):
    def pages_of(result):
        """As the scan left it, and after `load`."""
        for each in result, tpu_magic.load(result.path):
            each.to_html(tmp_path / "scan.html")
            explorer = visit(tmp_path / "scan.html", len(each.data))
            assert explorer.page.evaluate("[location.protocol, navigator.onLine]") == [
                "file:",
                False,
            ]
            yield explorer

    return pages_of


def test_objects_read_by_their_settings(pages_of):
    from keras import losses, optimizers

    params = {
        "objective": [losses.MeanSquaredError(), losses.MeanAbsoluteError()],
        "optimizer": [optimizers.Adam(3e-4), optimizers.Adam(3e-4, amsgrad=True)],
    }
    whole = "Adam(learning_rate=0.0003, amsgrad=True)"
    for explorer in pages_of(quick_scan(params=params)):
        assert explorer.tick_labels("objective") == ["MeanAbsoluteError()", "MeanSquaredError()"]
        assert set(explorer.tick_labels("optimizer")) == {"Adam(learning_rate=0.0003)", whole}
        assert explorer.filtered("amsgrad") == [1, 3]
        assert whole in explorer.text(".tmx-detail")
        assert {line["optimizer"] for line in explorer.downloaded()} == {whole}


class FailsLater(Calls):
    """After the search of four trials, `a=1` raises and `a=2` has no score. `a=4` never works."""

    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        a, is_again = arguments[4]["a"], len(self.params) > 4
        if a == 4 or (a == 1 and is_again):
            raise ValueError(f"no luck with {a}")
        return {"other" if a == 2 and is_again else "val_loss": a + len(self.params) / 1000}


def test_a_finalist_that_failed_opens_with_its_error_and_errors_have_a_column(pages_of):
    result = quick_scan(FailsLater(), {"a": [1, 2, 3, 4]}, confirm=3, together=1)
    assert "trial 0 failed when run again: ValueError: no luck with 1" in repr(result)
    for explorer in pages_of(result):
        assert explorer.text(".tmx-detail .tmx-badge") == "completed"
        raised, unscored = explorer.find(".tmx-finalist-failed").all()
        raised.click()
        assert explorer.text(".tmx-detail .tmx-badge") == "failed when run again"
        assert explorer.text(".tmx-error") == "ValueError: no luck with 1"
        assert "raise ValueError" in explorer.text(".tmx-traceback")
        unscored.click()
        assert explorer.text(".tmx-error") == "It gave no finite 'val_loss'."
        assert explorer.text('tr[data-trial="3"] td:last-child') == "ValueError: no luck with 4"
        assert explorer.filtered("a=3") == [2]
        assert explorer.button("error").count() == 0
        assert explorer.filtered("failed") == [3]
        headings = explorer.find(".tmx-sort").all_inner_texts()
        assert headings.index("error") < headings.index("a")  # In view, however many there are.


def validating_seldom(x_train, y_train, x_val, y_val, params):
    model = linear_model(params["rate"])
    history = model.fit(
        x_train,
        y_train,
        validation_data=(x_val, y_val),
        validation_freq=params["freq"],
        epochs=8,
        verbose=0,
    )
    return history, model


def epochs_drawn(explorer, number):
    """Those of a trial's validation curve, by where its training curve has its points."""
    explorer.find(f'tr[data-trial="{number}"]').click()
    explorer.settle()
    paths = explorer.find(".tmx-curves .tmx-highlight").evaluate_all(
        "paths => paths.map(path => path.getAttribute('d'))"
    )
    training, validation = ([float(x) for x in re.findall(r"[ML]([\d.]+),", d)] for d in paths)
    return [training.index(x) + 1 for x in validation]


@pytest.mark.parametrize("cv", [None, 2])
def test_validation_points_are_at_their_epochs_in_pruned_trials_too(pages_of, cv):
    params = [{"rate": [0.1, 0.05, 1e-5], "freq": [[2, 3, 7]]}, {"rate": [0.3], "freq": [3]}]
    result = quick_scan(validating_seldom, params, prune="halving", cv=cv, seed=0)
    assert result.data["status"][[0, 2, 3]].tolist() == ["completed", "pruned", "completed"]
    assert result.data["round_epochs"][2] == 7
    for explorer in pages_of(result):
        assert epochs_drawn(explorer, 0) == epochs_drawn(explorer, 2) == [2, 3, 7]
        assert epochs_drawn(explorer, 3) == [3, 6]
