"""The notebook that walks through workers, `train`, the follower and a parameter server."""

import pytest
from support.examples import cells_of
from support.kernel import Kernel
from support.ray_env import loopback_only, no_process_left

# Only TensorFlow runs all of it.
pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

ALONE = """
import json
seed = json.loads((scan.path / "run.json").read_text())["seed"]
options = dict(x_val=x_val, y_val=y_val, seed=seed)
both = scan, tpu_magic.scan(x[:2048], y[:2048], p, trial, "alone", **options)
"""


def test_the_cluster_notebook():
    with loopback_only(), Kernel() as kernel:
        with no_process_left(kernel.pid):
            for source in cells_of("cluster"):
                kernel.check(source)

        assert kernel.value("list(scan.data.status)") == ["completed"] * 4
        kernel.check(ALONE)
        ours, theirs = kernel.value("[list(s.data.sort_values('rate').val_loss) for s in both]")
        assert ours == pytest.approx(theirs, rel=1e-3)
        assert kernel.value("model.optimizer.iterations.numpy()") == 3 * 343

        assert kernel.value("[follower.returncode, list(followed.epoch)]") == [0, [1, 2, 3]]
        loss = kernel.value("np.mean((model(x_val).numpy().ravel() - y_val) ** 2)")
        assert kernel.value("followed.loss.iloc[-1]") == pytest.approx(loss, rel=1e-3)
        assert loss < 0.1

        assert kernel.value("forecast_model.optimizer.iterations.numpy()") == 3 * 50
        assert kernel.value("forecast_history.history['val_loss'][-1]") < 0.05
