"""What a step of a tf.data pipeline keeps of its arguments, which has no public form."""

from typing import Any

from tpu_magic.upstream.names import PrivateName

_PURPOSE = "noticing every edit of a tf.data set, after which you need `fresh=True`"
_FUNCTION = PrivateName("tensorflow.StructuredFunctionWrapper", "_func", speeds_up=_PURPOSE)
_GENERATOR = PrivateName("tensorflow.data.Dataset._GeneratorState", "_generator", _PURPOSE)

# The lists below are safe when a release renames an entry: the digest then differs from the
# stored one, so that a new run starts with a notice, and nothing is reused by mistake.
_KEY_FIELDS = (
    *("_tensors", "_filenames", "_batch_size", "_drop_remainder", "_count", "_start", "_stop"),
    *("_input_dataset", "_dataset_to_concatenate", "_datasets"),
)
_NEUTRAL_STEPS = ("_PrefetchDataset", "_OptionsDataset", "CacheDataset")
# Seeds differ each time, unless they are given. The others change only the speed.
_NEUTRAL_WORDS = ("seed", "parallel", "determin", "sloppy", "synchronous", "_use_", "_self_")


def key_fields(step: Any) -> dict[str, Any]:
    """The few arguments that the stored keys of parameter values rest on."""
    state = vars(step)
    wrappers = (state.get(name) for name in ("_map_func", "_predicate"))
    functions = [None if wrapper is None else _FUNCTION.of(wrapper) for wrapper in wrappers]
    return {name: state[name] for name in _KEY_FIELDS if name in state} | {"functions": functions}


def arguments(step: Any) -> dict[str, Any]:
    """All attributes that could bear on the rows, with functions as the user gave them."""
    return {
        name: _FUNCTION.of(value) if type(value).__name__ == "StructuredFunctionWrapper" else value
        for name, value in sorted(vars(step).items())
        if name != "_name" and not any(word in name for word in _NEUTRAL_WORDS)
    }


def source_arrays(step: Any) -> list[Any]:
    """The arrays that a pipeline was made from. Empty if it reads files or joins pipelines."""
    while "_input_dataset" in (state := vars(step)):
        step = state["_input_dataset"]
    return [each.numpy() for each in state.get("_tensors", ()) if each.dtype.is_numeric]


def kind_of(step: Any) -> str | None:
    """None for a step that hands on its rows as they are."""
    name = type(step).__name__
    return None if name in _NEUTRAL_STEPS else name.replace("Parallel", "").strip("_")


def generator_in(value: Any) -> Any:
    """The user's function, if `value` is where `from_generator` keeps it. Otherwise None."""
    is_state = type(value).__name__ == "_GeneratorState"
    return _GENERATOR.of(value) if is_state else None
