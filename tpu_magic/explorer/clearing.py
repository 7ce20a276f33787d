"""Noticing that the running cell's outputs were cleared, as a model function may do."""

import weakref
from contextlib import ExitStack
from typing import Any

import ipywidgets

from tpu_magic.common.patching import patched


class ClearWatch:
    """`cleared` turns true at each `clear_output()`, from now until the cell ends."""

    def __init__(self, shell: Any) -> None:
        self.cleared = False
        clear_output, enter = shell.display_pub.clear_output, ipywidgets.Output.__enter__
        entered: weakref.WeakSet[ipywidgets.Output] = weakref.WeakSet()

        def note_entry(output: ipywidgets.Output) -> Any:
            entered.add(output)
            return enter(output)

        def note_clearing(*args: Any, **kwargs: Any) -> None:
            # Inside `with ipywidgets.Output():`, only that widget is cleared.
            self.cleared |= not any(output.msg_id for output in entered)
            clear_output(*args, **kwargs)

        def stop(_result: object) -> None:
            patches.close()

        patches = ExitStack()
        patches.enter_context(patched(shell.display_pub, "clear_output", note_clearing))
        patches.enter_context(patched(ipywidgets.Output, "__enter__", note_entry))
        shell.events.register("post_run_cell", stop)
        patches.callback(shell.events.unregister, "post_run_cell", stop)
