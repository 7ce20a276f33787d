"""State that belongs to the process.

It lives in a module object without a file, which `%reload_ext`, `%autoreload` and `%reset` all
leave alone.
"""

import sys
from types import ModuleType
from typing import Any

_NAME = "_tpu_magic_process_state"


def process_state() -> dict[str, Any]:
    return vars(sys.modules.setdefault(_NAME, ModuleType(_NAME)))
