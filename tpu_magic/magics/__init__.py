"""The three magics: the only part that needs an IPython shell."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from tpu_magic.backends import choose_backend
from tpu_magic.common.hints import hint_for
from tpu_magic.magics import commands
from tpu_magic.magics.edits import edits_after
from tpu_magic.magics.tracebacks import drop_our_frames

_MAGICS = (
    ("line", "tpu", commands.tpu_line),
    ("cell", "tpu", commands.tpu_cell),
    ("cell", "tpu_scan", commands.tpu_scan_cell),
)


def register(shell: Any) -> None:
    unregister(shell)
    for kind, name, command in _MAGICS:
        shell.register_magic_function(_as_magic(command, shell), kind, name)
    shell.events.register("post_run_cell", _show_hint)
    choose_backend()


def unregister(shell: Any) -> None:
    for kind, name, _ in _MAGICS:
        shell.magics_manager.magics[kind].pop(name, None)
    # By module, as a reload may have left an older copy of the function behind.
    for callback in list(shell.events.callbacks["post_run_cell"]):
        if getattr(callback, "__module__", None) == __name__:
            shell.events.unregister("post_run_cell", callback)


def _as_magic(command: Callable[..., None], shell: Any) -> Callable[..., None]:
    @wraps(command)
    def magic(*text: str) -> None:
        __tracebackhide__ = True
        try:
            command(shell, *text)
        except BaseException as error:
            drop_our_frames(error, shell.user_global_ns)
            raise

    return magic


def _show_hint(result: Any) -> None:
    import IPython

    error = getattr(result, "error_in_exec", None)
    hint = hint_for(error) if error is not None else None
    # Colab's IPython does not show the notes of an exception.
    in_traceback = IPython.version_info >= (9,) and hint in getattr(error, "__notes__", ())
    if hint and not in_traceback:
        print(hint, file=sys.stderr, flush=True)
    if error is not None and (edits := edits_after(error, IPython.get_ipython().user_global_ns)):
        print(edits, file=sys.stderr, flush=True)
