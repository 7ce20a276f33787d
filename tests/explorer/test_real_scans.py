"""Real scans in the file that `to_html` writes, opened from `file://` with no network."""

import pytest
from support.scans import quick_scan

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


def test_objects_read_by_what_differs_and_a_trial_has_all_their_settings(pages_of):
    from keras import losses, optimizers

    params = {
        "objective": [losses.MeanSquaredError(), losses.MeanAbsoluteError()],
        "optimizer": [optimizers.Adam(3e-4), optimizers.Adam(3e-4, amsgrad=True)],
    }
    whole = "Adam(learning_rate=0.0003, amsgrad=True)"
    for explorer in pages_of(quick_scan(params=params)):
        assert explorer.tick_labels("objective") == ["MeanAbsoluteError()", "MeanSquaredError()"]
        assert set(explorer.tick_labels("optimizer")) == {"Adam(...)", "Adam(..., amsgrad=True)"}
        assert explorer.filtered("amsgrad") == [1, 3]
        assert whole in explorer.text(".tmx-detail")
        assert {line["optimizer"] for line in explorer.downloaded()} == {whole}
