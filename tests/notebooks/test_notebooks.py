"""The notebooks, executed as they stand, in a folder outside the checkout."""

import re
from contextlib import ExitStack

import pytest
from support.examples import cells_of, cells_of_page
from support.kernel import Kernel

pytestmark = pytest.mark.slow


def run_all(kernel, name):
    return "".join(kernel.check(source).text for source in cells_of(name))


def run_calmly(kernel, sources):
    """The text of cells that must write nothing to stderr."""
    cells = [kernel.check(source) for source in sources]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [output["text"] for output in outputs if output.get("name") == "stderr"] == []
    return "".join(cell.text for cell in cells)


@pytest.fixture(scope="module")
def shared_kernel():
    with Kernel() as kernel:
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """Keras is imported only once, and no notebook sees the names of another."""
    shared_kernel.check("%reset -f")
    return shared_kernel


@pytest.mark.once
def test_quickstart_shows_advice_and_no_warning(kernel):
    text = run_calmly(kernel, cells_of("quickstart"))
    assert kernel.value("list(scan.data['status'])") == ["completed"] * 12
    assert "so train for longer" in text
    assert "so try higher values" in text
    first, second = kernel.value("[s.data['val_loss'].min() for s in (scan, better)]")
    assert second < first / 2
    assert int(re.search(r"right on (\d+) of 150", text)[1]) >= 135

    again = run_calmly(kernel, cells_of("quickstart"))
    assert kernel.value("scan.details['reused']") == 12
    assert "so train for longer" in again


@pytest.mark.once
def test_tabular_recipe(kernel):
    run_calmly(kernel, cells_of("tabular"))
    assert kernel.value("list(scan.folds['status'])") == ["completed"] * 20
    assert kernel.value("len(scan.confirmation)") == 2
    assert min(kernel.value("[out_of_fold_auc, test_auc]")) > 0.97


@pytest.mark.once
def test_time_series_recipe(kernel):
    run_calmly(kernel, cells_of("time_series"))
    assert kernel.value("list(scan.folds['status'])") == ["completed"] * 9
    assert kernel.value("error / naive_error") < 0.75


@pytest.mark.once
def test_keras_tuner_recipe(kernel):
    *cells, best_models, table = cells_of("keras_tuner")
    run_calmly(kernel, [*cells, table])
    kernel.check(best_models)  # Keras warns that it loads no optimizer, as without tpu_magic.
    assert kernel.value("list(search.folds['status'])") == ["completed"] * 24
    assert kernel.value("tuner.get_best_hyperparameters()[0].values == search.best_params")
    assert kernel.value("test_accuracy") > 0.93

    run_calmly(kernel, cells)
    assert kernel.value("search.details['reused']") == 8


@pytest.mark.once
def test_the_cells_of_the_guide(kernel):
    cells = cells_of_page("docs/guide.md")
    next_scan = next(number for number, cell in enumerate(cells) if "next_params" in cell)
    run_calmly(kernel, cells[:next_scan])
    assert kernel.value("list(scan.advice['kind'])") == ["undertrained", "edge"]
    run_calmly(kernel, cells[next_scan:])
    assert kernel.value("len(second.confirmation)") == 3
    assert kernel.value("(final.name != 'ensemble', test_accuracy > 0.85)") == [True, True]

    run_calmly(kernel, cells[next_scan:])
    assert kernel.value("second.details['reused'] == len(second.data)")


@pytest.fixture(scope="module")
def emulating():
    """Gives a kernel with several devices and no names. There is one for each backend."""
    kernels = {}

    def kernel_on(backend, devices):
        if backend not in kernels:
            kernels[backend] = stack.enter_context(Kernel(env={"KERAS_BACKEND": backend}))
        kernels[backend].check("%reset -f")
        kernels[backend].check(f"%load_ext tpu_magic\n%tpu --emulate {devices}")
        return kernels[backend]

    with ExitStack() as stack:
        yield kernel_on


def test_self_check(runtime, emulating):
    kernel = emulating(runtime.backend, runtime.replicas)
    _, *earlier, report = [kernel.check(source) for source in cells_of("self_check")]
    assert "".join(cell.text for cell in earlier) == ""
    assert re.fullmatch(r"```text\n.*\n```\n", report.text, re.DOTALL)
    verdicts = re.findall(r"^(passed|skipped|FAILED): ", report.text, re.MULTILINE)
    on_jax = "passed" if runtime.backend == "jax" else "skipped"
    assert verdicts == ["passed"] * 7 + [on_jax] * 3, report.text
    assert "Versions: tpu_magic" in report.text


# Only one lane has both TensorFlow and kernels, so it runs the notebook on both backends.
@pytest.mark.tensorflow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_old_tpu_notebook(runtime, emulating, backend):
    kernel = emulating(backend, runtime.replicas)
    text = run_all(kernel, "old_tpu_notebook")
    assert kernel.value("list(scan.data['status'])") == ["completed"] * 4
    right = kernel.value("list(scan.data['val_accuracy'] * 45)")
    assert right == pytest.approx([round(count) for count in right], abs=1e-4)  # Of all 45 rows.
    assert text.count("on lines 3-8 was set aside") == 1
    assert text.count("All of its rows are scored") == 1
