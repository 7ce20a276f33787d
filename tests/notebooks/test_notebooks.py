"""The notebooks, executed as they stand, in a folder outside the checkout."""

import re
from pathlib import Path

import nbformat
import pytest
from support.kernel import Kernel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run_all(kernel, name):
    cells = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4).cells
    return "".join(kernel.check(cell.source).text for cell in cells if cell.cell_type == "code")


@pytest.mark.once
def test_quickstart():
    with Kernel() as kernel:
        text = run_all(kernel, "quickstart")
        assert kernel.value("list(scan.data['status'])") == ["completed"] * 13
    assert int(re.search(r"right on (\d+) of 150", text)[1]) >= 135


def test_self_check(runtime):
    with Kernel() as kernel:
        kernel.check(f"%load_ext tpu_magic\n%tpu --emulate {runtime.replicas}")
        text = run_all(kernel, "self_check")
    assert "FAILED" not in text
    assert text.count("passed: ") == 4


# Only one lane has both TensorFlow and kernels, so it runs the notebook on both backends.
@pytest.mark.tensorflow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_old_tpu_notebook(backend):
    with Kernel(env={"KERAS_BACKEND": backend}) as kernel:
        kernel.check("%load_ext tpu_magic\n%tpu --emulate 3")
        text = run_all(kernel, "old_tpu_notebook")
        assert kernel.value("list(scan.data['status'])") == ["completed"] * 4
        right = kernel.value("list(scan.data['val_accuracy'] * 45)")
    assert right == pytest.approx([round(count) for count in right], abs=1e-4)  # Of all 45 rows.
    assert text.count("You can delete lines 3-8.") == 1
    assert text.count("All of its rows are scored") == 1


@pytest.mark.once
def test_the_cells_of_the_readme():
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    with Kernel() as kernel:
        texts = [kernel.check(re.sub(r"%pip .*", "", cell)).text for cell in cells]
        assert kernel.value("list(scan.data['status'])") == ["completed"] * 4
    assert "'activation':" in texts[-1]
