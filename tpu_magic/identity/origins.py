"""What a value was before trials changed it, as far as this process has seen.

Keras builds a layer on its first call and negates a callback's `min_delta`. After a restart the
same cell makes the unchanged value again, so that is the one to store and to compare.
"""

from typing import Any

from tpu_magic.common.process import process_state


def remember(name: str, value: Any, before: str, after: str) -> None:
    """Trials have taken `value` from the digest `before` to the digest `after`."""
    if before != after:
        _origins()[name, id(value), after] = before


def before_trials(name: str, value: Any, digest: str) -> str:
    return _origins().get((name, id(value), digest), digest)


def _origins() -> dict[tuple[str, int, str], str]:
    # By id, to keep nothing alive. Another object with that id would need that digest too.
    return process_state().setdefault("digests before trials", {})
