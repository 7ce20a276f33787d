"""The steps of a tf.data pipeline, which TensorFlow shows only through private attributes."""

from functools import cache
from typing import Any, Literal

from tpu_magic.upstream.names import PrivateName

# "neutral" steps change neither which rows there are nor what they hold.
Kind = Literal["slices", "batch", "padded batch", "map", "repeat", "prefetch", "neutral"]

_INPUT, _SIZE, _DROPS, _SHAPES, _PADDING, _COUNT, _MAPPING = (
    PrivateName("tensorflow.data.Dataset", name)
    for name in (
        *("_input_dataset", "_batch_size", "_drop_remainder"),
        *("_padded_shapes", "_padding_values", "_count", "_map_func"),
    )
)
_FUNCTION = PrivateName("tensorflow.data.StructuredFunctionWrapper", "_func")
_GENERATOR = PrivateName("tensorflow.data.Dataset._GeneratorState", "_generator")
_IS_DISTRIBUTED = PrivateName("tensorflow.python.distribute.input_lib", "DistributedDataset")
_ORIGINAL = PrivateName("tensorflow.distribute.DistributedDataset", "_original_dataset")

# These lists are safe when a release renames an entry: a digest then differs from the stored one,
# so that a new run starts with a notice, and nothing is reused by mistake.
_PASSING_STEPS = ("_PrefetchDataset", "_OptionsDataset", "CacheDataset")
_FOR_SPEED = ("parallel", "determin", "sloppy", "synchronous", "_use_", "_self_")
# Once a global seed is set, TensorFlow draws a step's missing seed from the numbers below 2**31.
_LARGEST_GIVEN_SEED = 100_000


def kind_of(step: Any) -> Kind | None:
    return _kinds().get(type(step))


@cache
def _kinds() -> dict[type, Kind]:
    """The steps' classes, from examples: their names are private, and may change unnoticed."""
    import tensorflow as tf

    rows = tf.data.Dataset.range(1)
    same = tf.autograph.experimental.do_not_convert(lambda row: row)
    examples: dict[Kind, list[Any]] = {
        "slices": [tf.data.Dataset.from_tensor_slices([0])],
        "batch": [rows.batch(1), rows.batch(1, num_parallel_calls=1)],
        "padded batch": [rows.padded_batch(1)],
        "map": [rows.map(same), rows.map(same, num_parallel_calls=1)],
        "repeat": [rows.repeat()],
        "prefetch": [rows.prefetch(1)],
        "neutral": [rows.with_options(tf.data.Options()), rows.cache(), rows.shuffle(1, seed=0)],
    }
    return {type(step): kind for kind, steps in examples.items() for step in steps}


def input_of(step: Any) -> Any:
    return _INPUT.of(step)


def batch_size(batching: Any) -> Any:
    return _SIZE.of(batching)


def drops_remainder(batching: Any) -> bool:
    return bool(_DROPS.of(batching))


def padding(batching: Any) -> tuple[Any, Any]:
    """The shapes and values that `padded_batch` was given."""
    return _SHAPES.of(batching), _PADDING.of(batching)


def repeat_count(repeating: Any) -> int:
    """Negative for an endless repeat."""
    return int(_COUNT.of(repeating))


def mapped_function(mapping: Any) -> Any:
    return _FUNCTION.of(_MAPPING.of(mapping))


def mapped_graph(mapping: Any) -> Any:
    """The concrete function that `map` has traced."""
    return _MAPPING.of(mapping).function


def before_distribution(dataset: Any) -> Any:
    """The dataset that a strategy was given. None if it was given a function instead."""
    return _ORIGINAL.of(dataset) if isinstance(dataset, _IS_DISTRIBUTED.get()) else None


def name_of(step: Any) -> str | None:
    """A name for any step. None for one that hands on its rows as they are, in their order."""
    name = type(step).__name__
    return None if name in _PASSING_STEPS else name.replace("Parallel", "").strip("_")


def arguments(step: Any) -> dict[str, Any]:
    """All attributes that could bear on the rows, with functions as the user gave them."""
    return {
        name: _FUNCTION.of(value) if type(value).__name__ == "StructuredFunctionWrapper" else value
        for name, value in sorted(vars(step).items())
        if name != "_name" and not any(word in name for word in ("seed", *_FOR_SPEED))
    }


def given_seed(step: Any) -> int | None:
    """The step's own seed. None for 0, which also stands for none, and for one that looks drawn."""
    seed = int(vars(step).get("_seed2", 0))
    return seed if 0 < seed <= _LARGEST_GIVEN_SEED else None


def source_arrays(step: Any) -> list[Any]:
    """The arrays that a pipeline was made from. Empty if it reads files or joins pipelines."""
    while "_input_dataset" in (state := vars(step)):
        step = state["_input_dataset"]
    return [each.numpy() for each in state.get("_tensors", ()) if each.dtype.is_numeric]


def generator_in(value: Any) -> Any:
    """The user's function, if `value` is where `from_generator` keeps it. Otherwise None."""
    return _GENERATOR.of(value) if type(value).__name__ == "_GeneratorState" else None
