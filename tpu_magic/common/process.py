"""State that belongs to the process.

It lives in a module object without a file, which `%reload_ext`, `%autoreload` and `%reset` all
leave alone.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tpu_magic.common.notices import notify

_NAME = "_tpu_magic_process_state"


def process_state() -> dict[str, Any]:
    return vars(sys.modules.setdefault(_NAME, ModuleType(_NAME)))


def notify_once_per_process(message: str, say: Callable[[str], None] = notify) -> None:
    said = process_state().setdefault("said", set())
    if message not in said:
        said.add(message)
        say(message)
