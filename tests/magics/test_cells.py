"""`%tpu` and `%%tpu` in a real kernel."""

import re

import pytest

pytestmark = pytest.mark.slow

BUILD = "keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])"


def results(cell):
    shown = [out for out in cell.outputs if out["output_type"] == "execute_result"]
    return [out["data"]["text/plain"] for out in shown]


def test_tpu_shows_device_count_backend_and_versions(kernel, runtime):
    import keras

    text = kernel.check("%tpu").text
    assert f"{runtime.replicas} emulated CPU devices" in text
    assert f"Backend:  {runtime.backend}" in text
    assert f"Keras {keras.__version__}" in text
    assert kernel.value("strategy.num_replicas_in_sync") == runtime.replicas


def test_other_devices_need_a_restart(kernel):
    assert re.match("TpuMagicError: .*Restart the kernel", kernel.run("%tpu --emulate 2").error)


def test_names_land_in_the_notebook_and_models_on_every_device(kernel, runtime):
    kernel.check("import keras\nfrom support.placement import device_count\nscale = 2")
    kernel.check(f"%%tpu\nmodel = {BUILD}\ndef times(v): return v * scale\nt = [times(3)]")
    kernel.check("scale = 5")
    assert kernel.value("device_count(model), t, times(1)") == [runtime.replicas, [6], 5]
    assert kernel.value(f"device_count({BUILD})") == 1


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("1\n2", ["2"]),
        ("2;", []),
        ("2;  # quiet\n\n", []),
        ("'a;'", ["'a;'"]),
        ("v = 2", []),
        ("for v in [1]:\n    v", []),
        (" ", []),
        ("    v = 4\n    v", ["4"]),
        ("v = %who_ls no_such_type\nv", ["[]"]),
    ],
)
def test_the_last_expression_shows(kernel, body, shown):
    assert results(kernel.check(f"%%tpu\n{body}")) == shown


@pytest.mark.parametrize("mode", ["all", "last", "none", "last_expr_or_assign"])
def test_the_shells_own_display_setting_holds(kernel, mode):
    body = "1\nfor v in [2]:\n    v\nv = 3"
    kernel.check(f"get_ipython().ast_node_interactivity = {mode!r}")
    try:
        assert results(kernel.check(f"%%tpu\n{body}")) == results(kernel.check(body))
    finally:
        kernel.check("get_ipython().ast_node_interactivity = 'last_expr'")


def test_a_failure_stops_run_all_and_points_at_its_line(kernel):
    cell = kernel.run("%%tpu\n\nbefore = 1\ndef fail():\n    return 1 / 0\nfail()\nafter = 1")
    assert cell.status == "error"
    assert cell.error == "ZeroDivisionError: division by zero"
    assert re.search(r"-> 5 +return 1 / 0", cell.text)
    assert re.search(r"-> 6 fail\(\)", cell.text)
    assert kernel.value("'before' in dir(), 'after' in dir()") == [True, False]


def test_a_refusal_ends_at_the_users_line(kernel):
    cell = kernel.run(f"%%tpu\nimport keras\n{BUILD}.predict([['a', 'b']])")
    assert cell.error.startswith("TpuMagicError: `x` holds text")
    assert re.search(r"-> 3 keras.Sequential", cell.text)
    assert "tpu_magic/" not in cell.text


def test_any_other_error_keeps_our_frames_below_the_users_line(kernel):
    cell = kernel.run(
        "%%tpu\nfrom tpu_magic.common.patching import patched\nwith patched(1, 'a', 2): pass"
    )
    assert cell.error.startswith("TypeError")
    assert re.findall(r"tpu_magic/(\S+)\.py", cell.text) == ["common/patching"]


def test_a_syntax_error_points_at_its_line_and_nothing_runs(kernel):
    cell = kernel.run("%%tpu\nstarted = 1\n1 +* 2")
    assert re.match(r"SyntaxError: .*line 3\)", cell.error)
    assert kernel.value("'started' in dir()") is False


def test_functions_keep_their_source(kernel):
    kernel.check("%%tpu\nimport inspect\ndef one():\n    return 1")
    assert kernel.value("inspect.getsource(one)") == "def one():\n    return 1\n"


def test_top_level_await_is_refused(kernel):
    error = kernel.run("%%tpu\nimport asyncio\nawait asyncio.sleep(0)").error
    assert error.startswith("TpuMagicError: Line 3 has a top-level `await`")


def test_an_interrupt_stops_the_cell_and_leaves_the_scope(kernel):
    kernel.check("import keras, queue\nfrom support.placement import device_count")
    kernel.start("%%tpu\nprint('inside', flush=True)\nqueue.Queue().get(timeout=400)")
    kernel.wait_for("inside")
    kernel.interrupt()
    cell = kernel.wait()
    assert cell.error.startswith("KeyboardInterrupt")
    assert "queue.Queue().get" in cell.text
    assert not re.search(r"(queue|threading|tpu_magic/\S+)\.py", cell.text)
    assert kernel.value(f"device_count({BUILD})") == 1


@pytest.mark.parametrize("header", ["", "%%tpu\n"])
def test_a_hint_shows_once_beside_the_original_error(kernel, header):
    cell = kernel.run(f"{header}import keras\nkeras.optimizers.Adam(lr=0.1)")
    assert cell.error.startswith("ValueError: Argument(s) not recognized")
    assert cell.text.count("Hint: Keras 3 optimizers take `learning_rate=`") == 1


def test_the_users_own_strategy_variable_is_left_alone(kernel):
    kernel.check("strategy = 'buy and hold'")
    try:
        assert "Your own variable `strategy`" in kernel.check("%%tpu\npass").text
        assert kernel.check("%%tpu\npass").text == ""
        assert kernel.value("strategy") == "buy and hold"
    finally:
        kernel.check("del strategy\n%tpu")
