"""The recipes of docs/final-model.md, run as they are written. This environment has their tools."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.scans import X, Y, regression

import tpu_magic

PAGE = Path(__file__).parents[2] / "docs" / "final-model.md"


def test_the_recipes(runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    names = {
        "tpu_magic": tpu_magic,
        "x": X,
        "y": Y,
        "p": {"rate": [0.01, 0.1]},
        "model": regression,
    }
    recipes = PAGE.read_text().partition("## Recipes")[2]
    for code in re.findall(r"```python\n(.*?)```", recipes, re.DOTALL):
        exec(code, names)

    scan = names["scan"]
    scores = scan.data["val_loss"].tolist()
    errors = np.asarray(scan.best_model()(names["x_test"])) - names["y_test"]
    assert names["test_scores"]["loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert (names["study"].best_params, names["study"].best_value) == (
        scan.best_params,
        min(scores),
    )

    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
    from tensorboard.util.tensor_util import make_ndarray

    (file,) = tmp_path.glob("logs/trial-1/*")
    settings, score = (v for e in LegacyEventFileLoader(str(file)).Load() for v in e.summary.value)
    start = parse_session_start_info_plugin_data(settings.metadata.plugin_data.content)
    assert start.hparams["rate"].number_value == 0.1
    assert (score.tag, make_ndarray(score.tensor)) == ("val_loss", pytest.approx(scores[1]))

    runs = names["mlflow"].search_runs().sort_values("params.rate")
    assert runs["metrics.val_loss"].tolist() == pytest.approx(scores)
