"""The steps of a tf.data pipeline, which TensorFlow shows only through private attributes."""

from typing import Any

from tpu_magic.upstream.names import PrivateName

# Some of the names that `name_of` gives. A step of any other name is left as it is.
SLICES, BATCH, PADDED_BATCH = "TensorSliceDataset", "BatchDataset", "PaddedBatchDataset"
MAP, REPEAT, SHUFFLE = "MapDataset", "RepeatDataset", "ShuffleDataset"

# A step's arguments. The count of an endless repeat is negative.
INPUT, BATCH_SIZE, DROPS_REMAINDER, PADDED_SHAPES, PADDING, REPEAT_COUNT, MAPPING = (
    PrivateName("tensorflow.data.Dataset", name)
    for name in (
        *("_input_dataset", "_batch_size", "_drop_remainder"),
        *("_padded_shapes", "_padding_values", "_count", "_map_func"),
    )
)
_INPUTS = PrivateName("tensorflow.data.Dataset", "_inputs")
_FUNCTION = PrivateName("tensorflow.data.StructuredFunctionWrapper", "_func")
_GENERATOR = PrivateName("tensorflow.data.Dataset._GeneratorState", "_generator")
DISTRIBUTED = PrivateName("tensorflow.python.distribute.input_lib", "DistributedDataset")
BEFORE_DISTRIBUTION = PrivateName("tensorflow.distribute.DistributedDataset", "_original_dataset")

# These lists are safe when a release renames an entry: a digest then differs from the stored one,
# so that a new run starts with a notice, and nothing is reused by mistake.
_PASSING_STEPS = ("_PrefetchDataset", "_OptionsDataset", "CacheDataset")
_FOR_SPEED = ("parallel", "determin", "sloppy", "synchronous", "_use_", "_self_")
# Once a global seed is set, TensorFlow draws a step's missing seed from the numbers below 2**31.
_LARGEST_GIVEN_SEED = 100_000


def name_of(step: Any) -> str | None:
    """A name for any step. None for one that hands on its rows as they are, in their order."""
    name = type(step).__name__
    return None if name in _PASSING_STEPS else name.replace("Parallel", "").strip("_")


def mapped_function(mapping: Any) -> Any:
    return _FUNCTION.of(MAPPING.of(mapping))


def arguments(step: Any) -> dict[str, Any]:
    """All attributes that could bear on the rows, with functions as the user gave them."""
    return {
        name: _FUNCTION.of(value) if type(value).__name__ == "StructuredFunctionWrapper" else value
        for name, value in sorted(vars(step).items())
        if name != "_name" and not any(word in name for word in ("seed", *_FOR_SPEED))
    }


def caches_in_a_file(step: Any) -> bool:
    """Whether `cache(filename)` is among the steps up to this one."""
    is_cache = "_filename" in vars(step) and bool(vars(step)["_filename"].numpy())
    return is_cache or any(map(caches_in_a_file, _INPUTS.of(step)()))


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
