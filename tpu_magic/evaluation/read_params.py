"""The `params` of one evaluation, which notes the names that the function reads."""

from collections.abc import Callable
from typing import Any


def _reading_one(method: Callable[..., Any]) -> Callable[..., Any]:
    def reading(self: "Params", name: Any, *default: Any) -> Any:
        self.unread.pop(name, None)
        return method(self, name, *default)

    return reading


def _reading_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def reading(self: "Params") -> Any:
        self.unread.clear()
        return method(self)

    return reading


class Params(dict[str, Any]):
    """With an `__iter__` of its own, `**params` and `dict(params)` go through these methods too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unread = dict.fromkeys(dict.keys(self))

    __getitem__ = _reading_one(dict.__getitem__)
    get = _reading_one(dict.get)
    pop = _reading_one(dict.pop)
    setdefault = _reading_one(dict.setdefault)
    __iter__ = _reading_all(dict.__iter__)
    items = _reading_all(dict.items)
    values = _reading_all(dict.values)
    popitem = _reading_all(dict.popitem)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored or copied one is a plain dict, which opens without tpu_magic."""
        return dict, (dict(self),)
