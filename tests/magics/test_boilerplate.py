"""Old connection code is run here, after the rewrite. Any call that was missed fails."""

import ast
import os
from textwrap import dedent
from types import ModuleType

import pytest

from tpu_magic.magics.boilerplate import set_aside

pytestmark = pytest.mark.once

OLD = {
    "colab 2019": """
        address = "grpc://" + os.environ["COLAB_TPU_ADDR"]
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=address)
        tf.config.experimental_connect_to_host(resolver.master())
        tf.tpu.experimental.initialize_tpu_system(resolver)
        mine = tf.distribute.experimental.TPUStrategy(resolver)
    """,
    "contrib": """
        assert "COLAB_TPU_ADDR" in os.environ, "No TPU"
        worker = f"grpc://{os.environ['COLAB_TPU_ADDR']}"
        tf.compat.v1.disable_eager_execution()
        tf.config.experimental_connect_to_host(worker)
        resolver = tf.contrib.cluster_resolver.TPUClusterResolver(worker)
        topology = tf.contrib.distribute.initialize_tpu_system(resolver)
        mine = tf.contrib.distribute.TPUStrategy(resolver, steps_per_run=100)
    """,
    "kaggle": """
        try:
            tpu = tf.distribute.cluster_resolver.TPUClusterResolver()
            print("Running on TPU", tpu.master(), tpu.cluster_spec().as_dict()["worker"])
        except ValueError:
            tpu = None
        if tpu:
            tf.config.experimental_connect_to_cluster(tpu)
            tf.tpu.experimental.initialize_tpu_system(tpu)
            mine = tf.distribute.TPUStrategy(tpu)
        else:
            mine = tf.distribute.get_strategy()
    """,
    "the fallback is the branch taken": """
        if "TPU_NAME_THAT_IS_NOT_SET" in os.environ:
            mine = tf.distribute.TPUStrategy(tf.distribute.cluster_resolver.TPUClusterResolver())
        else:
            mine = tf.distribute.MirroredStrategy()
    """,
    "behind a guard": """
        if "COLAB_TPU_ADDR" not in os.environ:
            raise SystemExit("Not connected to a TPU runtime")
        else:
            mine = tf.distribute.TPUStrategy(tf.distribute.cluster_resolver.TPUClusterResolver())
    """,
    "after a guard": """
        if "COLAB_TPU_ADDR" not in os.environ:
            raise RuntimeError("Not connected to a TPU runtime")
        mine = tf.distribute.TPUStrategy(tf.distribute.cluster_resolver.TPUClusterResolver())
    """,
    "an address from an earlier cell": """
        tf.config.experimental_connect_to_host(WORKER)
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=WORKER)
        mine = tf.distribute.TPUStrategy(resolver)
    """,
    "connect()": """
        tpu = tf.distribute.cluster_resolver.TPUClusterResolver.connect(tpu="local")
        mine = tf.distribute.TPUStrategy(tpu) if tpu else tf.distribute.get_strategy()
    """,
    "in a function": """
        def fold():
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
                "grpc://{}".format(os.environ["COLAB_TPU_ADDR"])
            )
            tf.tpu.experimental.initialize_tpu_system(resolver)
            strategy = tf.distribute.TPUStrategy(resolver)
            tf.tpu.experimental.shutdown_tpu_system(resolver)
            return strategy
        mine = fold()
        assert fold() is mine
    """,
    "with": """
        with tf.distribute.TPUStrategy().scope() as mine:
            pass
    """,
}

NOT_CERTAIN = {
    "another library": "import jaxlike as tf\ns = tf.distribute.TPUStrategy()",
    "a class of the user's": "class TPUStrategy: pass\ns = TPUStrategy()",
    "an unknown name": "s = TPUStrategy()",
    "an argument named tf": "def f(tf):\n    return tf.distribute.TPUStrategy()",
    "a cluster that is no TPU": "tf.config.experimental_connect_to_cluster(spec)",
    "a strategy for GPUs": "s = tf.distribute.MirroredStrategy()",
    "only a look at the address": "address = os.environ['COLAB_TPU_ADDR']",
    "text": "s = 'tf.distribute.TPUStrategy(resolver)'",
    "model parallelism": """
        r = tf.distribute.cluster_resolver.TPUClusterResolver()
        s = tf.distribute.TPUStrategy(r, experimental_device_assignment=assignment)
    """,
    "a topology in use": """
        topology = tf.tpu.experimental.initialize_tpu_system(r)
        print(topology.mesh_shape)
    """,
}


def rewrite(source, **namespace):
    tree = ast.parse(dedent(source).strip())
    return tree, set_aside(tree, namespace)


@pytest.mark.parametrize("source", OLD.values(), ids=OLD)
def test_old_code_ends_with_the_kernels_strategy(runtime, source):
    # An empty module, in which any call that is left would fail.
    namespace = {"tf": ModuleType("tensorflow"), "os": os}
    tree, notice = rewrite(source, **namespace)
    exec(compile(tree, "cell", "exec"), namespace)
    assert namespace["mine"] is runtime.strategy
    assert "set aside" in notice


@pytest.mark.parametrize("source", NOT_CERTAIN.values(), ids=NOT_CERTAIN)
def test_what_is_not_certain_is_not_touched(source):
    tree, notice = rewrite(source)
    assert notice is None
    assert ast.dump(tree) == ast.dump(ast.parse(dedent(source).strip()))


def test_a_variable_named_tf_is_not_tensorflow():
    assert rewrite("tf.distribute.TPUStrategy()", tf=0.5)[1] is None


@pytest.mark.parametrize(
    "source",
    [
        "import tensorflow\ntensorflow.compat.v1.disable_eager_execution()",
        "import tensorflow.compat.v1 as v1\nv1.disable_eager_execution()",
        "from tensorflow.python.framework.ops import disable_eager_execution as off\noff()",
    ],
)
def test_names_are_followed_through_imports(source):
    tree, notice = rewrite(source)
    assert ast.unparse(tree.body[-1]) == "None"
    assert "on line 2 was set aside" in notice


def test_names_are_followed_into_earlier_cells():
    imported = type(
        "TPUStrategyV2", (), {"__module__": "tensorflow.python.distribute.tpu_strategy"}
    )
    assert "on line 1 was set aside" in rewrite("strategy = Made(r)", Made=imported)[1]


def test_a_check_of_the_address_that_guards_no_boilerplate_stays():
    check = "size = 1024 if 'COLAB_TPU_ADDR' in os.environ else 32"
    tree, _ = rewrite(f"s = tf.distribute.TPUStrategy()\n{check}")
    assert ast.unparse(tree.body[1]) == check


def test_a_strategy_outside_the_branches_is_no_fallback():
    tree, _ = rewrite("s = tf.distribute.TPUStrategy()\ns = tf.distribute.MirroredStrategy()")
    assert ast.unparse(tree.body[1]) == "s = tf.distribute.MirroredStrategy()"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("colab 2019", "on lines 1-5 was set aside"),
        ("in a function", "on lines 2-7 was set aside"),
        ("kaggle", "on lines 2, 7-9, 11 was set aside"),
        ("behind a guard", "on lines 1, 4 was set aside"),
        ("with", "on line 1 was set aside"),
    ],
)
def test_the_notice_names_the_lines(name, advice):
    assert advice in rewrite(OLD[name])[1]


def test_old_prints_do_not_call_a_cpu_a_tpu(runtime, capsys):
    exec(compile(rewrite(OLD["kaggle"])[0], "cell", "exec"), {})
    assert f"(no TPU: {runtime.replicas} emulated CPU devices)" in capsys.readouterr().out
