"""`python -m tpu_magic follow`, and following as a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support.lines import X, Y, line
from support.ray_env import no_process_left

from tpu_magic.__main__ import main
from tpu_magic.storage.checkpoints import CheckpointFolder

FORMAT_1 = Path(__file__).parents[1] / "storage" / "fixtures" / "checkpoints-format-1"


@contextmanager
def following(*flags):
    command = [sys.executable, "-m", "tpu_magic", "follow", "run", "--data", "data.npz", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test runner in the background passes SIGINT on as ignored.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def loss(text):
    row = json.loads(text)
    return row["epoch"], round(row["loss"])


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.filterwarnings("ignore:os.fork")
def test_followers_that_are_killed_and_interrupted_give_each_row_once():
    np.savez("data.npz", x=X, y=Y)
    folder = CheckpointFolder("run")
    with no_process_left(), following("--every", "0.05") as first:
        with folder.training():
            folder.save(1, line(4).save, {})
            assert loss(first.stdout.readline()) == (1, 88)
            first.kill()
            first.wait()
            folder.save(2, line(3).save, {})
            with following() as second:
                assert loss(second.stdout.readline()) == (2, 66)
                second.send_signal(signal.SIGINT)
                assert second.wait() == 130
                assert "Traceback" not in second.stderr.read()
            folder.save(3, line(2).save, {})
        with following() as third:
            rows, said = third.communicate()
    assert ([loss(row) for row in rows.splitlines()], third.returncode) == ([(3, 44)], 0)
    assert "Skipping 2 checkpoints" in said


TRAINER = """
import os, signal, sys
from pathlib import Path
from tpu_magic.storage.checkpoints import CheckpointFolder

model = Path(sys.argv[1]).read_bytes()

def die_half_way(path):
    path.write_bytes(model[: len(model) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

folder = CheckpointFolder("run")
with folder.training():
    folder.save(1, model, {"loss": 1})
    folder.save(2, die_half_way, {"loss": 0})
"""


@pytest.mark.once
def test_a_trainer_killed_in_mid_write_leaves_whole_epochs_and_no_lock(capsys):
    trainer = subprocess.run([sys.executable, "-c", TRAINER, FORMAT_1 / "epoch-0001.keras"])
    assert trainer.returncode == -signal.SIGKILL
    np.savez("data.npz", X, Y)
    assert main(["follow", "run", "--data", "data.npz", "--timeout", "0.1"]) == 0
    assert [loss(row) for row in capsys.readouterr().out.splitlines()] == [(1, 44)]
    folder = CheckpointFolder("run")
    with folder.training():
        assert (list(folder.models()), folder.logs(1)) == ([1], {"loss": 1})


# The doubles stand for the TPU alone: a JAX platform that must not start, and the variable
# that keeps TensorFlow from loading libtpu as it is imported.
BESIDE_A_TPU = """
import os, sys
import numpy as np

class Guard:
    def find_spec(self, name, *rest):
        if name == "tensorflow.python" and os.environ.get("TPU_LOAD_LIBRARY") != "0":
            sys.exit("TensorFlow took the chip")

sys.meta_path.insert(0, Guard())
if os.environ["KERAS_BACKEND"] == "jax":
    from jax.extend.backend import register_backend_factory
    register_backend_factory("chip", lambda: sys.exit("JAX took the chip"), priority=1000)

import tpu_magic
print(len(list(tpu_magic.follow("run", np.ones((3, 1)), np.ones(3)))))
assert not {"TPU_LOAD_LIBRARY", "JAX_PLATFORMS"} & os.environ.keys(), "A trainer would inherit it"
"""


@pytest.mark.slow
def test_it_never_opens_the_accelerator():
    shutil.copytree(FORMAT_1, "run")
    environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-c", BESIDE_A_TPU], env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.returncode) == ("2\n", 0), done.stderr


@pytest.mark.once
@pytest.mark.filterwarnings("always::tpu_magic.TpuMagicWarning")
def test_a_file_from_elsewhere_is_read_and_what_is_not_used_is_named(capsys):
    shutil.copytree(FORMAT_1, "run", ignore=shutil.ignore_patterns("followed"))
    np.savez_compressed("data.npz", X=X.astype(">f8"), y=Y.ravel().astype(">i2"), weights=X)
    assert main(["follow", "run", "--data", "data.npz"]) == 0
    printed = capsys.readouterr()
    assert [loss(row) for row in printed.out.splitlines()] == [(1, 44), (2, 22)]
    assert "Only X and y are read from data.npz, not weights." in printed.err


@pytest.mark.once
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("x,y\n1,2\n"), "not a whole .npz"),
        (
            lambda path: np.savez(path, inputs=X, labels=Y),
            "holds inputs, labels, and needs x and y",
        ),
        (lambda path: np.savez(path, x=X.astype(object), y=Y), "from numeric arrays"),
        (lambda path: np.savez(path, X=X, y=Y[:3]), "`y` has 3 rows"),
    ],
)
def test_bad_data_is_one_line_of_error(write, message, capsys):
    write(Path("data.npz"))
    assert main(["follow", "run", "--data", "data.npz"]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
